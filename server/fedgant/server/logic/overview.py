"""A run's state as the status that people and programs read."""

from collections.abc import Callable, Set
from statistics import fmean

from fedgant.common.names import natural_order
from fedgant.common.status import (
    AuditionStage,
    ClientStatus,
    Progress,
    Rejection,
    RoundStatus,
    RunStatus,
)
from fedgant.server.logic.events import Diff
from fedgant.server.logic.rounds import Wait, next_step
from fedgant.server.logic.state import Client, Round, State
from fedgant.server.logic.tasks import owes_audition

_ROUNDS_TO_EXTRAPOLATE = 5


def overview(
    state: State, now: float, connected: Set[str] | None = None, scoring: Progress | None = None
) -> RunStatus:
    return RunStatus(
        run_id=state.charter.plan.run_id,
        phase=state.phase,
        waiting_for=_waiting_for(state, now),
        error=state.failure,
        total_clients=state.settings.federation.clients,
        total_rounds=state.settings.federation.rounds,
        progress=scoring if state.phase == "scoring" else _progress(state, now),
        clients=tuple(
            _client_status(state, state.clients[name], connected)
            for name in sorted(state.clients, key=natural_order)
        ),
        rounds=tuple(round_status(state, round_) for round_ in state.rounds),
        contributions=state.scores.contributions if state.scores else (),
        notes=state.scores.notes if state.scores else (),
    )


def round_status(state: State, round_: Round) -> RoundStatus:
    reported = sorted(round_.diffs, key=natural_order)
    samples = [state.clients[name].samples for name in reported]

    def weighted(figure: Callable[[Diff], float]) -> float | None:
        return fmean([figure(round_.diffs[n]) for n in reported], samples) if reported else None

    return RoundStatus(
        round=round_.number,
        state=round_.stage,
        picked=tuple(sorted(round_.picked, key=natural_order)),
        reported=tuple(reported),
        rejected=tuple(Rejection(name=n, reason=r) for n, r in sorted(round_.rejections.items())),
        accuracy=round_.evaluation.accuracy if round_.evaluation else None,
        loss=round_.evaluation.loss if round_.evaluation else None,
        train_loss=weighted(lambda diff: diff.epoch_losses[-1]),
        client_accuracy=weighted(lambda diff: diff.base_accuracy),
        duration=round_.duration,
        bytes_up=sum(diff.size for diff in round_.diffs.values()),
        bytes_down=round_.bytes_down,
    )


def _waiting_for(state: State, now: float) -> str:
    step = next_step(state, now)
    if step is None:
        return ""
    if isinstance(step, Wait):
        return step.reason
    if state.phase == "scoring":
        return "the scores" if state.settings.scoring.enabled else "the results to be written"
    if state.open_round:
        return f"round {state.open_round.number} to be aggregated"
    return "the next round to start"


def _progress(state: State, now: float) -> Progress | None:
    federation = state.settings.federation
    if state.phase == "joining":
        ready = sum(not owes_audition(state, name) for name in state.clients)
        return Progress(label="Clients ready", done=ready, total=federation.clients)
    if state.phase != "training":
        return None
    seconds_left = None
    recent = state.rounds[: state.rounds_done][-_ROUNDS_TO_EXTRAPOLATE:]
    if recent:
        typical = fmean(round_.duration or 0 for round_ in recent)
        spent = now - state.open_round.opened_at if state.open_round else 0
        seconds_left = typical * (federation.rounds - state.rounds_done) - min(spent, typical)
    return Progress(
        label="Rounds", done=state.rounds_done, total=federation.rounds, seconds_left=seconds_left
    )


def _client_status(state: State, client: Client, connected: Set[str] | None) -> ClientStatus:
    return ClientStatus(
        name=client.name,
        samples=client.samples,
        classes=sum(count > 0 for count in client.histogram) if client.histogram else None,
        connected=None if connected is None else client.name in connected,
        audition=_audition_stage(state, client) if state.settings.scoring.enabled else None,
    )


def _audition_stage(state: State, client: Client) -> AuditionStage:
    if client.has_auditioned:
        return "done"
    if client.audition_rejection:
        return "rejected"
    return "missed" if state.rounds else "pending"
