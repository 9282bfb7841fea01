"""Which amendments a run can take. `fedgant verify` holds a record to the same rules."""

from collections.abc import Iterable, Iterator

from fedgant.common.config.settings import FederationSettings
from fedgant.common.documents.amendment import AUDITION_TIMEOUT, QUORUM, ROUNDS, SEATS
from fedgant.common.errors import InputError
from fedgant.common.text import counted, listed
from fedgant.server.logic.amendable import Values, amendable_values, amended
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import (
    AmendingEvent,
    ClientReadmitted,
    ClientRevoked,
    SettingsAmended,
)
from fedgant.server.logic.retraining import is_unfinished
from fedgant.server.logic.state import State


def what_is_new(state: State, event: AmendingEvent) -> AmendingEvent | None:
    """The event less all that is so already. Repeating an amendment therefore changes nothing."""
    if isinstance(event, SettingsAmended):
        now = amendable_values(state.settings)
        values = {k: value for k, value in event.values.items() if k not in now or now[k] != value}
        return event.model_copy(update={"values": values}) if values else None
    is_so = (event.name in state.revoked) == isinstance(event, ClientRevoked)
    return None if is_so and event.name in state.clients else event


def is_past_amending(state: State) -> bool:
    """Whether the run waits for no client again, so that its result may be in the making."""
    if state.scores or not state.has_all_rounds:
        return bool(state.scores)
    # Not by who has held-out images, since such a client can join during the scoring.
    is_test_due = not state.final_tests and any(round_.tests for round_ in state.rounds)
    return not (is_test_due or state.open_tests or is_unfinished(state))


def due_to_invites(state: State, invited: Attendance, now: float) -> Iterator[AmendingEvent]:
    """The events that bring the record into line with the list of invites."""
    revoked = (invited.revoked & state.clients.keys()) - state.revoked
    readmitted = state.revoked.intersection(invited.expected) if state.revoked else ()
    if (revoked or readmitted) and not is_past_amending(state):
        yield from (ClientRevoked(name=name, at=now) for name in sorted(revoked))
        yield from (ClientReadmitted(name=name, at=now) for name in sorted(readmitted))


def problems_with(state: State, event: AmendingEvent) -> list[str]:
    """Why the run cannot take this event, with the fix where there is one."""
    if is_past_amending(state):
        return ["The run has all that it needs from its clients, so nothing can change any more."]
    if not isinstance(event, SettingsAmended):
        if event.name in state.clients:
            return []
        joined = f"Its clients are {listed(sorted(state.clients), 20)}" if state.clients else ""
        return [f"{event.name!r:.120} has not joined the run. {joined or 'Nobody has'}."]
    try:
        federation = amended(state.settings, event.values).federation
    except InputError as error:
        return [str(error)]
    rules = {
        QUORUM: _against_quorum,
        SEATS: _against_seats,
        ROUNDS: _against_rounds,
        AUDITION_TIMEOUT: _against_audition_timeout,
    }
    found = ((key, rules[key](state, federation)) for key in event.values if key in rules)
    return [f"{key}: {problem}." for key, problem in found if problem]


def values_so_far(state: State) -> Iterator[Values]:
    """The amendable settings as the terms have them, and then as each amendment gave them."""
    yield amendable_values(state.charter.settings)
    for amendment in state.amendments:
        yield {change.key: change.after for change in amendment.changes}


def _against_quorum(state: State, new: FederationSettings) -> str | None:
    if state.settings.privacy.secure_aggregation:
        return (
            "with privacy.secure_aggregation it is the fewest diffs in a sum that the coordinator "
            "can read, so it decides privacy. Give the clients more time, or end the run with "
            "`fedgant stop`"
        )
    if state.has_all_rounds:
        return "the rounds are over, and nothing after them needs a quorum"
    if new.quorum and new.quorum > (left := new.clients - len(state.revoked)):
        return f"no round could get {new.quorum} diffs from the {counted(left, 'seat')} not revoked"
    return None


def _against_seats(state: State, new: FederationSettings) -> str | None:
    settings, charter = state.settings, state.charter
    if settings.privacy.secure_aggregation:
        return (
            "with privacy.secure_aggregation each client works out from it how many diffs a sum "
            "must have, so it decides privacy. To start without a client, lower audition.timeout"
        )
    if state.has_all_rounds:
        return "the rounds are over, so a seat is of no use any more"
    if new.clients < len(state.clients):
        return (
            f"{counted(len(state.clients), 'client has', 'clients have')} joined, and each keeps "
            "its seat. To go on without one, use `fedgant revoke`"
        )
    if charter.shard_sizes and new.clients > len(charter.shard_sizes):
        return (
            f"the data is split into {counted(len(charter.shard_sizes), 'shard')}, one for each "
            "seat. More would change every client's images, so they need a new run"
        )
    if charter.plan.fold_models and new.clients > charter.settings.federation.clients:
        return (
            "each client has shared out its privacy.epsilon among the tests of "
            f"{counted(charter.settings.federation.clients, 'client')}' models, so more need a new "
            "run"
        )
    owned = {name for clients in settings.scoring.owners.values() for name in clients}
    needed = len(owned | state.clients.keys())
    if new.clients < min(needed, settings.federation.clients):
        absent = listed(sorted(owned - state.clients.keys()))
        return (
            f"scoring.owners counts on seats for {absent}. To start without a client, lower "
            "audition.timeout"
        )
    return None


def _against_rounds(state: State, new: FederationSettings) -> str | None:
    planned = state.charter.plan.rounds
    if state.has_all_rounds:
        return (
            "the rounds are over, and what another would need is deleted. To train on, start a new "
            "run with this run's folder as `weights`"
        )
    if state.stopped_after:
        return f"the run has been told to stop after round {state.stopped_after}"
    if new.rounds < len(state.rounds):
        return (
            f"round {len(state.rounds)} has begun, so give that or more. To drop it, use "
            "`fedgant stop --now`"
        )
    if state.settings.privacy.epsilon and new.rounds > planned:
        return (
            f"with privacy.epsilon each client's noise is set for {counted(planned, 'round')}, "
            "and more would spend more than its budget"
        )
    return _over_the_limits(state, state.clients.keys() - state.revoked, new.rounds)


def _over_the_limits(state: State, names: Iterable[str], rounds: int) -> str | None:
    """Says which of these clients would not do so many rounds, if any."""
    planned = state.charter.plan.rounds
    limits = {name: state.clients[name].max_rounds for name in sorted(names)}
    causes, fixes = [], []
    if old := [name for name, most in limits.items() if not most and rounds > planned]:
        causes.append(
            f"{listed(old)} joined under a fedgant too old for more than {planned} rounds"
        )
        fixes.append("this fedgant on both sides")
    if capped := [f"{most} at {name}" for name, most in limits.items() if 0 < most < rounds]:
        causes.append(f"--max-rounds is {listed(capped)}")
        fixes.append("a higher --max-rounds")
    if not causes:
        return None
    return (
        f"{', and '.join(causes)}. Such a client can join again with {' or '.join(fixes)}, which "
        "costs it nothing"
    )


def _against_audition_timeout(state: State, new: FederationSettings) -> str | None:
    if state.rounds:
        return "round 1 has begun, and every wait from then on goes by federation.round_timeout"
    return None
