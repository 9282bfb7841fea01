"""What the coordinator does next."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedgant.common.seeds import derive_seed
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.logic.attendance import UNKNOWN, Attendance
from fedgant.server.logic.early_stopping import failed_round, has_stopped_improving
from fedgant.server.logic.events import (
    DiffExcluded,
    RoundOpened,
    RoundSealed,
    RunFailed,
    RunStopped,
    StandInsPicked,
)
from fedgant.server.logic.outliers import find_enormous
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.tasks import owes_audition


@dataclass(frozen=True)
class Wait:
    """The step of waiting, for this reason and at most until this time."""

    reason: str
    until: float


@dataclass(frozen=True)
class Aggregate:
    """The step of closing a sealed round."""

    round: Round


@dataclass(frozen=True)
class Score:
    """The step of making the result, once the rounds are over."""

    pass


Step = (
    Wait
    | Aggregate
    | Score
    | DiffExcluded
    | RoundOpened
    | StandInsPicked
    | RoundSealed
    | RunStopped
    | RunFailed
)


def next_step(state: State, now: float, attendance: Attendance = UNKNOWN) -> Step | None:
    """Decides the next step: an event to record, work to do, or a reason to wait.

    It returns None once the run is over.
    """
    match state.phase:
        case "joining":
            return _while_joining(state, now, attendance)
        case "training" if state.open_round:
            return _during_round(state, state.open_round, now, attendance)
        case "training" if has_stopped_improving(state):
            return RunStopped(last_round=state.rounds_done, cause="patience")
        case "training":
            return _open_round(state, now)
        case "scoring":
            return Score()
    return None


def pick_clients(names: Iterable[str], count: int, seed: int, round_number: int) -> tuple[str, ...]:
    """Picks a round's clients by a seeded draw, whatever their order of arrival or connection."""
    drawn = sorted(names, key=lambda name: (derive_seed(seed, "pick", round_number, name), name))
    return tuple(sorted(drawn[:count]))


def _open_round(state: State, now: float) -> RoundOpened:
    settings = state.settings
    number = len(state.rounds) + 1
    picked = pick_clients(state.clients, settings.federation.picks, settings.seed, number)
    return RoundOpened(picked=picked, at=now)


def _while_joining(state: State, now: float, attendance: Attendance) -> Step:
    federation, timeout = state.settings.federation, state.settings.audition.timeout
    awaited = []
    if absent := federation.clients - len(state.clients):
        invited = attendance.unseated(state)
        who = f" (invited: {listed(invited)})" if invited else ""
        awaited.append(f"{absent} of {counted(federation.clients, 'client')} to join{who}")
    owing = [name for name in sorted(state.clients) if owes_audition(state, name)]
    if owing := [name for name in owing if not attendance.is_revoked(name)]:
        awaited.append(f"{_named(owing, attendance)} to audition")
    if awaited and now < state.started_at + timeout:
        return Wait(", and for ".join(awaited), state.started_at + timeout)
    if len(state.clients) < federation.diffs_needed:
        return RunFailed(
            reason=f"{len(state.clients)} of {counted(federation.clients, 'client')} joined within "
            f"audition.timeout ({format_duration(timeout)}), and a round needs "
            f"{federation.diffs_needed}."
        )
    return _open_round(state, now)


def _during_round(state: State, round_: Round, now: float, attendance: Attendance) -> Step:
    if round_.stage == "aggregating":
        return Aggregate(round_)
    federation = state.settings.federation
    deadline = max(round_.opened_at, round_.extended_at) + federation.round_timeout
    silent = [name for name in round_.picked if round_.awaits(name)]
    likely = [name for name in silent if now < deadline and not attendance.is_given_up(state, name)]
    lacking = (quorum := attendance.quorum(state)) - len(round_.diffs)
    if stand_ins := _stand_ins(state, round_, lacking - len(likely), attendance):
        return StandInsPicked(picked=stand_ins, at=now)
    if (awaited := silent if lacking > 0 else likely) and now < deadline:
        return Wait(f"{_named(awaited, attendance)} to report in round {round_.number}", deadline)
    if exclusion := find_enormous(state, round_):
        return exclusion
    if lacking <= 0:
        return RoundSealed()
    causes = [f"{name}: {reason}" for name, reason in sorted(round_.rejections.items())[:5]]
    if silent:
        timeout = format_duration(federation.round_timeout)
        causes.append(f"{listed(silent)}: nothing within federation.round_timeout ({timeout})")
    heading = (
        f"Round {round_.number} has {counted(len(round_.diffs), 'usable diff')}, and its quorum "
        f"is {quorum}."
    )
    return failed_round(state, "\n  ".join([heading, *causes]))


def _stand_ins(state: State, round_: Round, count: int, attendance: Attendance) -> tuple[str, ...]:
    if count <= 0:
        return ()
    spare = filter(attendance.is_connected, state.clients.keys() - set(round_.picked))
    return pick_clients(spare, count, state.settings.seed, round_.number)


def _named(names: Iterable[str], attendance: Attendance) -> str:
    def labelled(name: str) -> str:
        if attendance.is_revoked(name):
            return f"{name} (revoked)"
        return f"{name} (not connected)" if attendance.is_away(name) else name

    return listed(map(labelled, names))
