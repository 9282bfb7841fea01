"""A run's state as the status that people and programs read."""

from collections.abc import Iterator
from statistics import fmean

from fedgant.common.documents.status import (
    AuditionStage,
    ClientStatus,
    IgnoredPush,
    Progress,
    Rejection,
    RoundStatus,
    RunStatus,
)
from fedgant.common.names import natural_order
from fedgant.common.text import utc
from fedgant.server.logic import retraining
from fedgant.server.logic.attendance import UNKNOWN, Attendance
from fedgant.server.logic.events import AUDITION, StoredSums
from fedgant.server.logic.rounds import Step, is_evaluation_due, next_step
from fedgant.server.logic.state import Client, Round, State
from fedgant.server.logic.tasks import is_unscored, owes_audition, owes_counts, owes_solo
from fedgant.server.logic.waiting import Wait

_ROUNDS_TO_EXTRAPOLATE = 5


def run_status(
    state: State,
    now: float,
    attendance: Attendance = UNKNOWN,
    scoring: Progress | None = None,
    earlier: RunStatus | None = None,
) -> RunStatus:
    """A run's status. Only the last round can change, so an `earlier` status lends the rest."""
    step = next_step(state, now, attendance := attendance.under(state))
    closed = earlier.rounds[:-1] if earlier else ()
    recent = [round_status(state, round_) for round_ in state.rounds[len(closed) :]]
    if recent and is_evaluating(state):
        # A stage of its own would make the status unreadable to earlier releases.
        recent[-1] = recent[-1].model_copy(update={"state": "aggregating"})
    is_best_kept = state.settings.evaluation.keep == "best"
    final_sums = state.final_sums()
    is_being_scored = state.phase == "scoring" and not retraining.is_unfinished(state)
    status = RunStatus(
        run_id=state.charter.plan.run_id,
        phase=state.phase,
        waiting_for=_waiting_for(state, step),
        deadline=utc(step.until) if isinstance(step, Wait) else None,
        error=state.failure,
        total_clients=state.settings.federation.clients,
        metric=state.settings.evaluation.metric,
        total_rounds=state.total_rounds,
        progress=scoring if is_being_scored else _progress(state, now),
        clients=tuple(
            _client_status(state, state.clients[name], attendance, final_sums.get(name))
            for name in sorted(state.clients, key=natural_order)
        ),
        rounds=(*closed, *recent),
        contributions=state.scores.contributions if state.scores else (),
        notes=state.scores.notes if state.scores else (),
        ignored=tuple(_ignored(state)),
        kept_round=(is_best_kept and state.kept_round) or None,
        warnings=state.scores.warnings if state.scores else (),
        currency=state.settings.scoring.currency,
        method=state.settings.scoring.method,
        amendments=state.amendments,
    )
    return status if state.settings.privacy.show_class_counts else _without_counts(status)


def _without_counts(status: RunStatus) -> RunStatus:
    """Leaves out each figure on the clients' images, as report/hidden_counts.py does."""
    of_clients = dict.fromkeys(("classes", "alone", "joint"))
    of_rounds: dict[str, object] = {
        **dict.fromkeys(("train_loss", "client_accuracy", "held_out")),
        "held_out_by_site": {},
    }
    return status.model_copy(
        update={
            "clients": tuple(client.model_copy(update=of_clients) for client in status.clients),
            "rounds": tuple(round_.model_copy(update=of_rounds) for round_ in status.rounds),
        }
    )


def is_evaluating(state: State) -> bool:
    """Whether the latest round's figures still wait for the clients' tests."""
    is_open = bool(state.open_tests and not state.open_tests.is_final)
    return state.phase in ("training", "scoring") and (is_open or is_evaluation_due(state))


def round_status(state: State, round_: Round) -> RoundStatus:
    sums = round_.tests.sums if round_.tests else {}
    values = ((name, sums[name].value) for name in sorted(sums, key=natural_order))
    return RoundStatus(
        round=round_.number,
        state=round_.stage,
        picked=tuple(sorted(round_.picked, key=natural_order)),
        reported=tuple(sorted(round_.diffs, key=natural_order)),
        rejected=tuple(Rejection(name=n, reason=r) for n, r in sorted(round_.rejections.items())),
        train_loss=state.train_loss(round_),
        client_accuracy=state.client_accuracy(round_),
        duration=round_.duration,
        bytes_up=sum(diff.size for diff in round_.diffs.values()),
        bytes_down=round_.bytes_down,
        held_out=round_.tests.value if round_.tests else None,
        held_out_by_site={name: value for name, value in values if value is not None},
        **(round_.evaluation or {}),
    )


def _ignored(state: State) -> Iterator[IgnoredPush]:
    for client in state.clients.values():
        if client.audition_rejection:
            yield IgnoredPush(name=client.name, round=AUDITION, reason=client.audition_rejection)
        if client.solo_rejection:
            reason = f"its solo model was rejected: {client.solo_rejection}"
            yield IgnoredPush(name=client.name, round=AUDITION, reason=reason)
    for (name, number, _), reason in state.ignored.items():
        yield IgnoredPush(name=name, round=number, reason=reason)


def _waiting_for(state: State, step: Step | None) -> str:
    if step is None:
        return ""
    if isinstance(step, Wait):
        return step.reason
    if state.open_tests or is_evaluating(state):
        return "the clients' tests to be pooled"
    if state.phase == "scoring" and retraining.is_unfinished(state):
        return "the next step of the retraining"
    if state.phase == "scoring":
        return "the scores" if state.settings.scoring.enabled else "the results to be written"
    if state.open_round:
        return f"round {state.open_round.number} to be aggregated"
    return "the next round to start"


def _progress(state: State, now: float) -> Progress | None:
    federation = state.settings.federation
    if state.phase == "joining":
        duties = owes_counts, owes_audition, owes_solo
        ready = sum(not any(owes(state, name) for owes in duties) for name in state.clients)
        return Progress(label="Clients ready", done=ready, total=federation.clients)
    if state.phase != "training":
        return retraining.progress(state) if state.phase == "scoring" else None
    seconds_left = None
    recent = state.rounds[: state.rounds_done][-_ROUNDS_TO_EXTRAPOLATE:]
    if recent:
        typical = fmean(round_.duration or 0 for round_ in recent)
        spent = now - state.open_round.opened_at if state.open_round else 0
        seconds_left = typical * (state.total_rounds - state.rounds_done) - min(spent, typical)
    return Progress(
        label="Rounds", done=state.rounds_done, total=state.total_rounds, seconds_left=seconds_left
    )


def _client_status(
    state: State, client: Client, attendance: Attendance, joint: StoredSums | None
) -> ClientStatus:
    return ClientStatus(
        name=client.name,
        samples=client.samples,
        classes=sum(count > 0 for count in client.histogram) if client.histogram else None,
        connected=None if attendance.connected is None else attendance.is_connected(client.name),
        revoked=attendance.is_revoked(client.name),
        audition=_audition_stage(state, client) if state.settings.scoring.has_auditions else None,
        alone=client.alone.value if client.alone and client.audition else None,
        joint=joint.value if joint else None,
        solo=_solo_stage(state, client) if state.settings.scoring.retrains else None,
    )


def _solo_stage(state: State, client: Client) -> AuditionStage:
    if state.has_solos(client.name):
        return "done"
    if client.solo_rejection:
        return "rejected"
    return "missed" if is_unscored(state, client.name) else "pending"


def _audition_stage(state: State, client: Client) -> AuditionStage:
    if client.has_auditioned:
        return "done"
    if client.audition_rejection:
        return "rejected"
    return "missed" if state.rounds else "pending"
