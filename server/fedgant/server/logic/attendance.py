"""Who is there and who may come. It is known only to a live coordinator, and is never stored."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedgant.common.expiry import Expiry
from fedgant.common.masking.rules import fixed_quorum
from fedgant.server.logic.state import State


@dataclass(frozen=True)
class Attendance:
    """Which clients are connected, invited or revoked at one moment."""

    connected: Set[str] | None = None
    """None when that is not known."""
    expected: tuple[str, ...] = ()
    """The clients with a valid invite, in the order of their invites."""
    reserved: Set[str] = frozenset()
    """Every name that has had an invite, or is shut out."""
    withdrawn: Set[str] = frozenset()
    """The revoked clients in whose place nobody has been invited since."""
    may_be_replaced: bool = False
    """An invite was revoked a moment ago, which is also the first step in replacing one."""
    long_away: Set[str] = frozenset()
    """Those that have not been connected for a whole `federation.round_timeout`."""
    transferring: Set[str] = field(default=frozenset(), compare=False)
    """Those whose upload or download has moved lately. It may be cut at this moment."""
    expiries: Mapping[str, Expiry] = field(default_factory=dict)
    """Of the invites that have one. A client whose invite has expired is only away."""

    @cached_property
    def revoked(self) -> set[str]:
        return set(self.reserved).difference(self.expected)

    def under(self, state: State) -> "Attendance":
        """With the clients that the run has shut out, of which the list of invites may not know."""
        if not (shut_out := state.revoked - self.reserved):
            return self
        connected = self.connected and self.connected - shut_out
        return replace(self, connected=connected, reserved=self.reserved | shut_out)

    def is_connected(self, name: str) -> bool:
        return name in (self.connected or ())

    def is_away(self, name: str) -> bool:
        return self.connected is not None and name not in self.connected

    def is_revoked(self, name: str) -> bool:
        return name in self.revoked

    def has_expired(self, name: str) -> bool:
        return name in self.expiries and self.expiries[name].stage == "past"

    def unseated(self, state: State) -> list[str]:
        return [name for name in self.expected if name not in state.clients]

    def seats_to_fill(self, state: State) -> int:
        """The empty seats, less those that were kept for clients whose invites are withdrawn."""
        empty = state.settings.federation.clients - len(state.clients)
        given_up = len(self.withdrawn - state.clients.keys())
        return min(max(empty - given_up, len(self.unseated(state))), empty)

    def members(self, state: State) -> int:
        """How many clients have joined and are not revoked."""
        return len(state.clients) - len(self.revoked & state.clients.keys())

    def seats_left(self, state: State) -> int:
        """The run's seats, less those of the revoked."""
        return self.members(state) + self.seats_to_fill(state)

    def quorum(self, state: State) -> int:
        federation = state.settings.federation
        if state.settings.privacy.secure_aggregation:
            return fixed_quorum(federation)
        quorum = federation.quorum_among(self.seats_left(state))
        if federation.quorum or not state.rounds:
            return quorum
        # A round waits for no empty seat, so one that is kept for a newcomer must not fail it.
        return min(quorum, max(self.members(state), 1))

    def is_given_up(self, state: State, name: str) -> bool:
        """Whether to stop waiting for a client: it is revoked, or is away and missed its last turn.

        So a client that never returns delays the run by one deadline, and not by one in each round.
        A link that keeps dropping while a transfer gets further is no absence.
        """
        is_absent = self.is_away(name) and name not in self.transferring
        return self.is_revoked(name) or (is_absent and _missed_its_last_turn(state, name))


UNKNOWN = Attendance()


def _missed_its_last_turn(state: State, name: str) -> bool:
    for bundle in reversed(state.retraining.bundles if state.retraining else ()):
        if name in bundle.missed or (name in bundle.clients and not bundle.is_open):
            return name in bundle.missed
    if (tests := state.final_tests) and not tests.is_open and name in tests.asked:
        return name not in tests.answers
    for round_ in reversed(state.rounds[: state.rounds_done]):
        if (tests := round_.tests) and not tests.is_open and name in tests.asked:
            return name not in tests.answers
        if name in round_.picked:
            return name not in round_.diffs and name not in round_.rejections
    client = state.clients[name]
    if state.settings.scoring.retrains:
        return bool(state.rounds) and not (state.has_solos(name) or client.solo_rejection)
    auditions_are_over = state.settings.scoring.has_auditions and bool(state.rounds)
    return auditions_are_over and not (client.has_auditioned or client.audition_rejection)
