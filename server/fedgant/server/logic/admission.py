"""Which seat a joining client gets."""

import math
from dataclasses import dataclass, replace

from fedgant.common.limits import MAX_IMAGES, MAX_SAMPLE_BATCH_BYTES
from fedgant.common.names import confusion, distinct_name, shard_name
from fedgant.common.plan import MIN_SAMPLES, Choice
from fedgant.common.text import counted, listed
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import ClientJoined
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.state import Client, State


@dataclass(frozen=True)
class DataOffer:
    """What a client says about the images that it brings."""

    samples: int
    fingerprint: str
    name_hint: str


@dataclass(frozen=True)
class Applicant:
    """A client that asks to join."""

    ticket_hash: str
    name: str | None
    own_data: DataOffer | None
    """None asks for a shard."""
    evaluates: bool = False
    """It has held-out images."""
    choice: Choice | None = None
    max_rounds: int = 0
    """As in `ClientJoined`."""


@dataclass(frozen=True)
class Contested:
    """The answer to an applicant when every seat that would suit it is held.

    If all the holders prove to be alive, it gets the refusal.
    """

    holders: frozenset[str]
    refusal: RefusalError


def admit(state: State, applicant: Applicant, attendance: Attendance) -> ClientJoined | Contested:
    own_data = applicant.own_data
    if not own_data and not state.charter.shard_sizes:
        raise RefusalError(RefusalKind.INVALID, "This run has no shards to lease. Give --data.")
    if (state.charter.plan.evidence == "any") != bool(applicant.choice):
        raise RefusalError(
            RefusalKind.INVALID,
            "A client says what evidence it sends if scoring.evidence is any, and only then.",
        )
    if state.settings.privacy.epsilon and applicant.choice and applicant.choice.max_samples:
        raise RefusalError(RefusalKind.INVALID, "A run with privacy.epsilon takes no samples.")
    # A call can wait here for a seat's holder to fall silent, and be revoked meanwhile.
    if applicant.name and attendance.is_revoked(applicant.name):
        raise shut_out(applicant.name)
    if applicant.name and attendance.has_expired(applicant.name):
        expiry = attendance.expiries[applicant.name]
        raise RefusalError(RefusalKind.EXPIRED, expiry.with_fix(applicant.name))
    check_rounds(state, applicant.max_rounds)
    if earlier := existing_seat(state, applicant, attendance):
        return _rejoin(earlier, applicant, attendance, bool(state.settings.privacy.epsilon))
    if applicant.name not in attendance.expected:
        for name in sorted(state.revoked):
            if _is_known_as(state.clients[name], applicant):
                raise shut_out(name)
    if own_data:
        _check_size(state, own_data.samples, applicant.choice)
    if applicant.name in state.clients:
        return _start_afresh(state, applicant, attendance)
    if applicant.name:
        _check_distinct(state, applicant.name, attendance)
    shard_holders = [] if own_data or applicant.name else _open_to_all(state, attendance)
    shard_holders = [client for client in shard_holders if client.shard is not None]
    shard_holders = [client for client in shard_holders if client.choice == applicant.choice]
    vacant = next((c for c in shard_holders if not attendance.is_connected(c.name)), None)
    kept = [] if applicant.name in attendance.expected else attendance.unseated(state)
    has_room = len(state.clients) + len(kept) < state.settings.federation.clients
    # Once the rounds have begun, a newcomer is most likely a dead client's replacement.
    if vacant and (state.rounds or not has_room):
        return _seat_of(vacant, applicant)
    if has_room:
        return _new_seat(state, applicant, attendance)
    seats = counted(state.settings.federation.clients, "client")
    held = f", counting the seats kept for {listed(kept)}" if kept else ""
    full = RefusalError(
        RefusalKind.FULL,
        f"The run already has its {seats}{held}. To get back in, use the same --name and data as "
        "before. For more seats, the operator raises federation.clients, with `fedgant amend` or "
        "in a new run.",
    )
    if not shard_holders:
        raise full
    return Contested(frozenset(client.name for client in shard_holders), full)


def shut_out(name: str) -> RefusalError:
    return RefusalError(
        RefusalKind.UNKNOWN_CALLER, f"The seat of {name} has been revoked. Ask the run's operator."
    )


def check_rounds(state: State, allowed: int) -> None:
    """Refuses a client whose `max_rounds` is below the run's number."""
    rounds, planned = state.total_rounds, state.charter.plan.rounds
    # Collecting the results is no part of any round.
    if state.scores or rounds <= (allowed or planned):
        return
    raise RefusalError(
        RefusalKind.INVALID,
        f"This run has {counted(rounds, 'round')}, and --max-rounds is {allowed}. Raise it, or ask "
        "the operator for fewer rounds."
        if allowed
        else f"The operator has raised this run from {counted(planned, 'round')} to {rounds}, and "
        "this client's fedgant is too old to follow that. Upgrade it.",
    )


def _is_known_as(client: Client, applicant: Applicant) -> bool:
    same_data = applicant.own_data and applicant.own_data.fingerprint == client.fingerprint
    return bool(same_data) or client.ticket_hash == applicant.ticket_hash


def _open_to_all(state: State, attendance: Attendance) -> list[Client]:
    return [client for client in state.clients.values() if client.name not in attendance.reserved]


def _check_distinct(state: State, name: str, attendance: Attendance) -> None:
    # The operator chose the names of the invited, and those of the sites of `fedgant run`.
    if name in attendance.expected or state.charter.sites:
        return
    if problem := confusion(name, [*state.clients, *attendance.expected]):
        raise RefusalError(RefusalKind.NAME_TAKEN, problem)


def _check_size(state: State, samples: int, choice: Choice | None) -> None:
    if not MIN_SAMPLES <= samples <= MAX_IMAGES:
        raise RefusalError(
            RefusalKind.INVALID,
            f"A client needs at least {MIN_SAMPLES} images, and at most {MAX_IMAGES:,}.",
        )
    plan = state.charter.plan.narrowed(choice)
    count = plan.sample_batch_size(samples)
    if count * math.prod(plan.images.shape) > MAX_SAMPLE_BATCH_BYTES:
        raise RefusalError(
            RefusalKind.INVALID,
            f"This client's sample batch of {count:,} images would be over the limit of "
            f"{MAX_SAMPLE_BATCH_BYTES >> 30} GiB. Ask for a lower scoring.samples_per_client.",
        )


def existing_seat(state: State, applicant: Applicant, attendance: Attendance) -> Client | None:
    if applicant.name:
        client = state.clients.get(applicant.name)
        # An invited client cannot choose another name, so until round 1 it may change its data.
        may_change = applicant.name in attendance.expected and not state.rounds
        # Beginning again would spend its epsilon twice.
        may_change &= not state.settings.privacy.epsilon
        return None if client and may_change and not _has_data_of(client, applicant) else client
    return next((c for c in _open_to_all(state, attendance) if _is_known_as(c, applicant)), None)


def _rejoin(
    client: Client, applicant: Applicant, attendance: Attendance, is_private: bool
) -> ClientJoined | Contested:
    if is_private and not _has_data_of(client, applicant):
        raise RefusalError(
            RefusalKind.NAME_TAKEN,
            f"A client named {client.name} has joined with another record of its privacy budget. "
            "If that was you, join as the same user and with the same XDG_STATE_HOME as before: a "
            "new record would spend epsilon again. Otherwise use a name of your own.",
        )
    if not _has_data_of(client, applicant):
        is_invited = client.name in attendance.expected
        raise RefusalError(
            RefusalKind.NAME_TAKEN,
            f"A client named {client.name} has joined with other data. "
            f"{'Give' if is_invited else 'Choose another --name or, if that was you, give'} the "
            f"same data{' and held-out images' if client.evaluates else ''} as before.",
        )
    if client.choice != applicant.choice:
        raise RefusalError(
            RefusalKind.INVALID,
            f"{client.name} joined this run to send {client.choice}, and would now send "
            f"{applicant.choice}. Give the same --share-samples, --max-samples and --max-epsilon "
            "as the first time.",
        )
    return _contest(client, applicant, attendance) or _seat_of(client, applicant)


def _start_afresh(
    state: State, applicant: Applicant, attendance: Attendance
) -> ClientJoined | Contested:
    assert applicant.name
    if contested := _contest(state.clients[applicant.name], applicant, attendance):
        return contested
    others = {name: client for name, client in state.clients.items() if name != applicant.name}
    seat = _new_seat(replace(state, clients=others), applicant, attendance)
    return seat.model_copy(update={"afresh": True})


def _contest(client: Client, applicant: Applicant, attendance: Attendance) -> Contested | None:
    """Returns a contest if another connected process holds this client's seat, or else None."""
    name = client.name
    if not attendance.is_connected(name) or client.ticket_hash == applicant.ticket_hash:
        return None
    is_invited = name in attendance.expected
    other_way = "ask for an invite of your own" if is_invited else "choose another --name"
    message = f"The client {name} is already connected. Stop that one, or {other_way}."
    return Contested(frozenset([name]), RefusalError(RefusalKind.NAME_TAKEN, message))


def _has_data_of(client: Client, applicant: Applicant) -> bool:
    return client.fingerprint == (applicant.own_data.fingerprint if applicant.own_data else None)


def _seat_of(client: Client, applicant: Applicant) -> ClientJoined:
    return ClientJoined(
        name=client.name,
        ticket_hash=applicant.ticket_hash,
        samples=client.samples,
        shard=client.shard,
        fingerprint=client.fingerprint,
        max_rounds=applicant.max_rounds,
        evaluates=applicant.evaluates,
        choice=applicant.choice,
    )


def _new_seat(state: State, applicant: Applicant, attendance: Attendance) -> ClientJoined:
    taken = {*state.clients, *attendance.reserved}
    if own_data := applicant.own_data:
        return ClientJoined(
            name=applicant.name or distinct_name(own_data.name_hint, taken),
            ticket_hash=applicant.ticket_hash,
            samples=own_data.samples,
            fingerprint=own_data.fingerprint,
            max_rounds=applicant.max_rounds,
            evaluates=applicant.evaluates,
            choice=applicant.choice,
        )
    sizes = state.charter.shard_sizes
    shard = _free_shard(state, applicant.name or "", attendance.unseated(state))
    return ClientJoined(
        name=applicant.name or distinct_name(shard_name(shard), taken),
        ticket_hash=applicant.ticket_hash,
        samples=sizes[shard],
        shard=shard,
        max_rounds=applicant.max_rounds,
        evaluates=applicant.evaluates,
        choice=applicant.choice,
    )


def _free_shard(state: State, name: str, invited: list[str]) -> int:
    """Chooses the shard for a new client.

    The last shards go to the invited in their order, so that arriving first changes nothing.
    """
    leased = {client.shard for client in state.clients.values()}
    shards = [shard for shard in range(len(state.charter.shard_sizes)) if shard not in leased]
    free = {shard_name(shard): shard for shard in shards}
    if name in free:
        return free[name]
    return shards[max(invited.index(name) - len(invited), -len(shards)) if name in invited else 0]
