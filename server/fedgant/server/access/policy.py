"""Who a caller is, and what it may call. Trust belongs to the listener, never to an address."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from fedgant.common.limits import MAX_CALLS_PER_INVITE
from fedgant.server.access.roster import Guest, Roster
from fedgant.server.logic.refusal import Ground, RefusalError

Trust = Literal["invited", "anyone", "anyone-until-invites"]
"""The first is TLS. The second is --insecure, and the third is loopback without that flag."""

_FOR_WATCHERS = {"GetStatus", "WatchStatus", "GetContributions", "ServerReflectionInfo"}
"""Any other call, a new one too, is for clients alone."""


class Policy:
    def __init__(self, trust: Trust, roster: Roster, max_plaintext_calls: int) -> None:
        self._trust = trust
        self._roster = roster
        self._max_plaintext_calls = max_plaintext_calls
        self._in_flight = Counter[str | None]()

    def authenticate(self, token: str) -> Guest | None:
        """None is a caller on a plaintext listener, whatever token it shows."""
        if self._trust == "anyone":
            return None
        if self._trust == "anyone-until-invites" and not self._roster.guests():
            return None
        guest = self._roster.holder_of(token) if self._trust == "invited" else None
        if not guest:
            raise RefusalError(
                Ground.UNKNOWN_CALLER,
                "This run takes only invited callers, and the call has no invite of this run's. "
                "Ask its operator for one.",
            )
        if guest.revoked:
            raise RefusalError(
                Ground.UNKNOWN_CALLER,
                f"The invite of {guest.name} has been revoked. Ask the run's operator for another.",
            )
        return guest

    @contextmanager
    def permit(self, guest: Guest | None, method: str) -> Iterator[None]:
        if guest and guest.role != "client" and method not in _FOR_WATCHERS:
            raise RefusalError(
                Ground.NOT_ALLOWED,
                f"The invite of {guest.name} is read-only: it works with `fedgant status`. Ask the "
                "run's operator for a client's invite.",
            )
        key = guest.token_sha256 if guest else None
        most = MAX_CALLS_PER_INVITE if guest else self._max_plaintext_calls
        if self._in_flight[key] >= most:
            raise RefusalError(Ground.BUSY, f"The limit of {most:,} calls in flight is reached.")
        self._in_flight[key] += 1
        try:
            yield
        finally:
            self._in_flight[key] -= 1
