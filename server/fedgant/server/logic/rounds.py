"""What the coordinator does next."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedgant.common.durations import format_duration
from fedgant.common.seeds import derive_seed
from fedgant.common.wording import counted, listed
from fedgant.server.logic.events import RoundOpened, RoundSealed, RunFailed
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.tasks import owes_audition


@dataclass(frozen=True)
class Wait:
    reason: str
    until: float


@dataclass(frozen=True)
class Aggregate:
    round: Round


@dataclass(frozen=True)
class Score:
    pass


Step = Wait | Aggregate | Score | RoundOpened | RoundSealed | RunFailed


def next_step(state: State, now: float) -> Step | None:
    """An event to record, work to do, or a reason to wait. None once the run is over."""
    match state.phase:
        case "joining":
            return _while_joining(state, now)
        case "training" if state.open_round:
            return _during_round(state, state.open_round, now)
        case "training":
            return _open_round(state, now)
        case "scoring":
            return Score()
    return None


def pick_clients(names: Iterable[str], count: int, seed: int, round_number: int) -> tuple[str, ...]:
    """A fair draw that depends on neither the order of arrival nor who is connected."""
    drawn = sorted(names, key=lambda name: (derive_seed(seed, "pick", round_number, name), name))
    return tuple(sorted(drawn[:count]))


def _open_round(state: State, now: float) -> RoundOpened:
    settings = state.settings
    number = len(state.rounds) + 1
    picked = pick_clients(state.clients, settings.federation.picks, settings.seed, number)
    return RoundOpened(picked=picked, at=now)


def _while_joining(state: State, now: float) -> Step:
    federation, timeout = state.settings.federation, state.settings.audition.timeout
    awaited = []
    if absent := federation.clients - len(state.clients):
        awaited.append(f"{absent} of {counted(federation.clients, 'client')} to join")
    if owing := [name for name in sorted(state.clients) if owes_audition(state, name)]:
        awaited.append(f"{listed(owing)} to audition")
    if awaited and now < state.started_at + timeout:
        return Wait(", and for ".join(awaited), state.started_at + timeout)
    if len(state.clients) < federation.diffs_needed:
        return RunFailed(
            reason=f"{len(state.clients)} of {counted(federation.clients, 'client')} joined within "
            f"audition.timeout ({format_duration(timeout)}), and a round needs "
            f"{federation.diffs_needed}."
        )
    return _open_round(state, now)


def _during_round(state: State, round_: Round, now: float) -> Step:
    if round_.stage == "aggregating":
        return Aggregate(round_)
    federation = state.settings.federation
    deadline = round_.opened_at + federation.round_timeout
    silent = [name for name in round_.picked if round_.awaits(name)]
    if silent and now < deadline:
        return Wait(f"{listed(silent)} to report in round {round_.number}", deadline)
    if len(round_.diffs) >= federation.diffs_needed:
        return RoundSealed()
    causes = [f"{name}: {reason}" for name, reason in sorted(round_.rejections.items())[:5]]
    if silent:
        timeout = format_duration(federation.round_timeout)
        causes.append(f"{listed(silent)}: nothing within federation.round_timeout ({timeout})")
    heading = (
        f"Round {round_.number} has {counted(len(round_.diffs), 'usable diff')}, and its quorum "
        f"is {federation.diffs_needed}."
    )
    return RunFailed(reason="\n  ".join([heading, *causes]))
