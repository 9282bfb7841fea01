"""Who a caller is, and what it may call. Trust belongs to the listener, never to an address."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from fedgant.common.limits import MAX_CALLS_PER_INVITE, MAX_HEALTH_CALLS
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.storage.invite_list import Invitee, InviteList

Trust = Literal["invited", "anyone", "anyone-until-invites"]
"""Whom a listener admits.

The first is TLS. The second is --insecure, and the third is loopback without that flag.
"""

_FOR_WATCHERS = {"GetStatus", "WatchStatus", "GetContributions", "ServerReflectionInfo"}
"""The calls that a watcher may make. Any other call, a new one too, is for clients alone."""


@dataclass(frozen=True)
class Call:
    """What the policy knows of an incoming call."""

    method: str
    token: str = field(repr=False)
    is_health: bool


class Policy:
    """Decides who a listener's caller is, what it may call, and how many calls it may have open."""

    def __init__(self, trust: Trust, invite_list: InviteList, max_plaintext_calls: int) -> None:
        self._trust = trust
        self._invite_list = invite_list
        self._max_plaintext_calls = max_plaintext_calls
        self._in_flight = Counter[str]()

    def authenticate(self, call: Call) -> Invitee | None:
        """Returns the invitee who makes a call, or refuses the call.

        It returns None for a health check or a plaintext caller, whatever token that shows.
        """
        if call.is_health or self._trust == "anyone":
            return None
        if self._trust == "anyone-until-invites" and not self._invite_list.invitees():
            return None
        invitee = self._invite_list.holder_of(call.token) if self._trust == "invited" else None
        if not invitee:
            raise RefusalError(
                RefusalKind.UNKNOWN_CALLER,
                "This run takes only invited callers, and the call has no invite of this run's. "
                "Ask its operator for one.",
            )
        if invitee.revoked:
            raise RefusalError(
                RefusalKind.UNKNOWN_CALLER,
                f"The invite of {invitee.name} has been revoked. Ask the run's operator for "
                "another.",
            )
        if (expiry := invitee.expiry) and expiry.stage == "past":
            raise RefusalError(RefusalKind.EXPIRED, expiry.with_fix(invitee.name))
        return invitee

    @contextmanager
    def permit(self, invitee: Invitee | None, call: Call) -> Iterator[None]:
        if invitee and invitee.role != "client" and call.method not in _FOR_WATCHERS:
            raise RefusalError(
                RefusalKind.NOT_ALLOWED,
                f"The invite of {invitee.name} is read-only: it works with `fedgant status`. Ask "
                "the run's operator for a client's invite.",
            )
        if invitee:
            key, most = invitee.token_sha256, MAX_CALLS_PER_INVITE
        elif call.is_health:
            key, most = "health", MAX_HEALTH_CALLS
        else:
            key, most = "plaintext", self._max_plaintext_calls
        if self._in_flight[key] >= most:
            raise RefusalError(
                RefusalKind.BUSY, f"The limit of {most:,} calls in flight is reached."
            )
        self._in_flight[key] += 1
        try:
            yield
        finally:
            self._in_flight[key] -= 1
