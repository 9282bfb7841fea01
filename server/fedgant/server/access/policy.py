"""Who a caller is, and what it may call. Trust belongs to the listener, never to an address."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from fedgant.common.limits import MAX_CALLS_PER_INVITE, MAX_HEALTH_CALLS
from fedgant.server.logic.refusal import Ground, RefusalError
from fedgant.server.storage.roster import Guest, Roster

Trust = Literal["invited", "anyone", "anyone-until-invites"]
"""The first is TLS. The second is --insecure, and the third is loopback without that flag."""

_FOR_WATCHERS = {"GetStatus", "WatchStatus", "GetContributions", "ServerReflectionInfo"}
"""Any other call, a new one too, is for clients alone."""


@dataclass(frozen=True)
class Call:
    method: str
    token: str = field(repr=False)
    is_health: bool


class Policy:
    def __init__(self, trust: Trust, roster: Roster, max_plaintext_calls: int) -> None:
        self._trust = trust
        self._roster = roster
        self._max_plaintext_calls = max_plaintext_calls
        self._in_flight = Counter[str]()

    def authenticate(self, call: Call) -> Guest | None:
        """None is a health check or a plaintext caller, whatever token it shows."""
        if call.is_health or self._trust == "anyone":
            return None
        if self._trust == "anyone-until-invites" and not self._roster.guests():
            return None
        guest = self._roster.holder_of(call.token) if self._trust == "invited" else None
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
    def permit(self, guest: Guest | None, call: Call) -> Iterator[None]:
        if guest and guest.role != "client" and call.method not in _FOR_WATCHERS:
            raise RefusalError(
                Ground.NOT_ALLOWED,
                f"The invite of {guest.name} is read-only: it works with `fedgant status`. Ask the "
                "run's operator for a client's invite.",
            )
        if guest:
            key, most = guest.token_sha256, MAX_CALLS_PER_INVITE
        elif call.is_health:
            key, most = "health", MAX_HEALTH_CALLS
        else:
            key, most = "plaintext", self._max_plaintext_calls
        if self._in_flight[key] >= most:
            raise RefusalError(Ground.BUSY, f"The limit of {most:,} calls in flight is reached.")
        self._in_flight[key] += 1
        try:
            yield
        finally:
            self._in_flight[key] -= 1
