"""What the coordinator does next."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from fedgant.common.documents.amendment import AUDITION_TIMEOUT
from fedgant.common.seeds import derive_seed
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.logic import masking, retraining
from fedgant.server.logic.attendance import UNKNOWN, Attendance
from fedgant.server.logic.early_stopping import failed_round, has_stopped_improving
from fedgant.server.logic.events import (
    DiffExcluded,
    DiffRejected,
    EvaluationOpened,
    RoundOpened,
    RoundSealed,
    RunFailed,
    RunStopped,
    StandInsPicked,
)
from fedgant.server.logic.outliers import find_enormous
from fedgant.server.logic.state import Round, SiteTests, State
from fedgant.server.logic.tasks import owes_audition, owes_counts, owes_solo
from fedgant.server.logic.waiting import (
    Wait,
    deadline_from,
    deadline_of,
    named,
    reconnected_by,
    wait_for,
)


@dataclass(frozen=True)
class Aggregate:
    """The step of closing a sealed round."""

    round: Round


@dataclass(frozen=True)
class WeighClasses:
    """The step of settling balanced class weights, from the counts that have come."""


@dataclass(frozen=True)
class PoolSums:
    """The step of closing an evaluation, with the sums that have come."""

    tests: SiteTests


@dataclass(frozen=True)
class Score:
    """The step of making the result, once the rounds are over."""

    pass


Step = (
    Wait
    | WeighClasses
    | Aggregate
    | PoolSums
    | Score
    | masking.Step
    | retraining.Step
    | EvaluationOpened
    | DiffExcluded
    | DiffRejected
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
        case "training" | "scoring" if state.open_tests:
            return _during_tests(state, state.open_tests, now, attendance)
        case "training" | "scoring" if is_evaluation_due(state):
            return EvaluationOpened(final=False, at=now)
        case "training" if has_stopped_improving(state):
            return RunStopped(last_round=state.rounds_done, cause="patience")
        case "training":
            return _open_round(state, now)
        case "scoring" if is_final_evaluation_due(state):
            return EvaluationOpened(final=True, at=now)
        case "scoring" if retraining.is_unfinished(state):
            return retraining.next_step(state, now, attendance)
        case "scoring":
            return Score()
    return None


def is_evaluation_due(state: State) -> bool:
    """Whether the latest round has made a model that the clients have yet to be asked to test."""
    is_untested = bool(state.rounds) and not state.open_round and not state.latest_tests
    plan = state.charter.plan
    is_wanted = plan.tests_rounds or not plan.privacy.epsilon
    return is_untested and is_wanted and _has_held_out_images(state)


def is_final_evaluation_due(state: State) -> bool:
    return state.phase == "scoring" and not state.final_tests and _has_held_out_images(state)


def _has_held_out_images(state: State) -> bool:
    return any(client.evaluates for client in state.clients.values())


def pick_clients(names: Iterable[str], count: int, seed: int, round_number: int) -> tuple[str, ...]:
    """Picks a round's clients by a seeded draw, whatever their order of arrival or connection."""
    drawn = sorted(names, key=lambda name: (derive_seed(seed, "pick", round_number, name), name))
    return tuple(sorted(drawn[:count]))


def _open_round(state: State, now: float) -> RoundOpened:
    settings = state.settings
    number = len(state.rounds) + 1
    picked = pick_clients(state.clients, settings.federation.picks, settings.seed, number)
    return RoundOpened(picked=picked, at=now)


def _owes_own_models(state: State, name: str) -> bool:
    return owes_audition(state, name) or owes_solo(state, name)


def _while_joining(state: State, now: float, attendance: Attendance) -> Step:
    seats, timeout = state.settings.federation.clients, state.settings.audition.timeout
    members, quorum = attendance.members(state), attendance.quorum(state)
    awaited = []
    # The class weights have waited for the empty seats already.
    if absent := 0 if state.balanced_weights else attendance.seats_to_fill(state):
        invited = [
            named([name], attendance) if attendance.has_expired(name) else name
            for name in attendance.unseated(state)
        ]
        who = f" (invited: {listed(invited)})" if invited else ""
        awaited.append(f"{absent} of {counted(seats, 'client')} to join{who}")
    owes, duty = owes_audition, "audition"
    if state.settings.scoring.retrains:
        owes, duty = _owes_own_models, "train alone"
    if state.awaits_counts:
        owes, duty = owes_counts, "send class counts"
    owing = [name for name in sorted(state.clients) if owes(state, name)]
    if owing := [name for name in owing if not attendance.is_revoked(name)]:
        awaited.append(f"{named(owing, attendance)} to {duty}")
    if (short := quorum - members - absent) > 0:
        wanted = counted(short, "new invite" if attendance.withdrawn else "more client")
        awaited.append(f"{wanted}, since the quorum is {quorum}")
    # Round 1 would close the auditions to whoever is about to be invited.
    if attendance.may_be_replaced and not awaited:
        awaited.append("a few seconds, in case the revoked invite is replaced")
    deadline = deadline_from(state, state.started_at, timeout, AUDITION_TIMEOUT)
    if awaited and now < deadline:
        refusals = _refusals(state, lambda name: name in owing or absent > 0, attendance)
        unseated = attendance.unseated(state) if absent else []
        duties = ["join"] * bool(absent) + [duty] * bool(owing)
        reason = ", and for ".join(awaited) + refusals
        return Wait(reason, deadline, (*unseated, *owing), " and ".join(duties))
    if members < quorum:
        revoked = ", not counting the revoked," if members < len(state.clients) else ""
        return RunFailed(
            reason=f"{members} of {counted(seats, 'client')}{revoked} joined within "
            f"audition.timeout ({format_duration(timeout)}), and a round needs {quorum}."
        )
    return WeighClasses() if state.awaits_counts else _open_round(state, now)


def _during_round(state: State, round_: Round, now: float, attendance: Attendance) -> Step:
    if round_.stage == "aggregating":
        return Aggregate(round_)
    if round_.masking and round_.masking.stage != "keys":
        return masking.after_the_roster(state, round_, now, attendance)
    timeout = state.settings.federation.round_timeout
    silent = {
        name: deadline_from(state, round_.stand_ins.get(name, round_.opened_at), timeout)
        for name in round_.picked
        if round_.awaits(name)
    }
    in_time = [name for name in silent if now < silent[name]]
    # A connection that the coordinator's own absence has cut says nothing about its client.
    may_reconnect = now < reconnected_by(state, timeout)
    is_given_up = attendance.is_revoked if may_reconnect else partial(attendance.is_given_up, state)
    likely = [name for name in in_time if not is_given_up(name)]
    lacking = (quorum := attendance.quorum(state)) - len(round_.answered)
    if stand_ins := _stand_ins(state, round_, lacking - len(likely), attendance):
        return StandInsPicked(picked=stand_ins, at=now)
    if awaited := in_time if lacking > 0 else likely:
        duty = masking.DUTIES["keys"] if round_.masking else "report"
        until = max(silent[name] for name in awaited)
        refusals = _refusals(state, awaited.__contains__, attendance)
        return wait_for(awaited, f"{duty} in round {round_.number}", until, attendance, refusals)
    if exclusion := masking.find_mismatch(round_) or find_enormous(state, round_):
        return exclusion
    if lacking <= 0:
        # A resume has cleared its rejection, and the report must account for each signed diff.
        if gone := min(round_.excluded.keys() & silent.keys(), default=None):
            reason = "it is enormous, and no other has come since the run was resumed"
            return DiffRejected(name=gone, round=round_.number, reason=reason)
        return masking.fix_roster(round_, quorum) if round_.masking else RoundSealed()
    causes = [f"{name}: {reason}" for name, reason in sorted(round_.rejections.items())[:5]]
    if silent:
        within = f"federation.round_timeout ({format_duration(timeout)})"
        causes.append(f"{listed(silent)}: nothing within {within}")
    if expired := list(filter(attendance.has_expired, silent)):
        causes.append(f"{listed(expired)}: the invite has expired, and `fedgant renew` extends it")
    heading = (
        f"Round {round_.number} has {counted(len(round_.answered), 'usable diff')}, and its quorum "
        f"is {quorum}."
    )
    return failed_round(state, "\n  ".join([heading, *causes]))


def _during_tests(state: State, tests: SiteTests, now: float, attendance: Attendance) -> Step:
    """Waits for the clients' sums as a round does for their diffs, but needs no quorum."""
    timeout = state.settings.federation.round_timeout
    deadline = deadline_from(state, tests.opened_at, timeout)
    silent = filter(tests.awaits, sorted(tests.asked))
    deadlines = {name: deadline_of(state, name, deadline, timeout, attendance) for name in silent}
    if awaited := [name for name in deadlines if now < deadlines[name]]:
        model = "the final model" if tests.is_final else f"the model of round {tests.round}"
        return wait_for(awaited, f"test {model}", max(deadlines.values()), attendance)
    return PoolSums(tests)


def _stand_ins(state: State, round_: Round, count: int, attendance: Attendance) -> tuple[str, ...]:
    if count <= 0:
        return ()
    spare = filter(attendance.is_connected, state.clients.keys() - set(round_.picked))
    return pick_clients(spare, count, state.settings.seed, round_.number)


def _refusals(
    state: State, is_awaited: Callable[[str | None], bool], attendance: Attendance
) -> str:
    """The end of a reason to wait: which setting each awaited client has last refused, if any."""
    last = {refusal.name: refusal for refusal in state.refusals}
    clauses = [
        refusal.describe()
        for name, refusal in last.items()
        if is_awaited(name) and not attendance.is_revoked(name or "")
    ]
    return f", but {listed(clauses)}" if clauses else ""
