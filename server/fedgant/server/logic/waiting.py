"""Waiting for clients: until when, and how the status names them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fedgant.common.documents.amendment import ROUND_TIMEOUT
from fedgant.common.text import listed
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.state import State

RECONNECT_SECONDS = 60.0
"""What clients get, at the least, to connect and send again after the coordinator was long away."""


@dataclass(frozen=True)
class Wait:
    """The step of waiting, for this reason and at most until this time."""

    reason: str
    until: float
    names: tuple[str, ...] = field(default=(), compare=False)
    duty: str = field(default="", compare=False)
    """These two repeat parts of the reason, for programs."""


def wait_for(
    names: Sequence[str], duty: str, until: float, attendance: Attendance, but: str = ""
) -> Wait:
    return Wait(f"{named(names, attendance)} to {duty}{but}", until, tuple(names), duty)


def deadline_from(state: State, start: float, timeout: float, key: str = ROUND_TIMEOUT) -> float:
    """When a wait ends. `timeout` is the setting of this `key`, or a multiple of that."""
    start = _start_as_amended(state, start, timeout, key)
    # However often the coordinator is away, the time to reconnect is added only once.
    latest = start + timeout + min(timeout, RECONNECT_SECONDS)
    return min(max(start + timeout, reconnected_by(state, timeout)), latest)


def _start_as_amended(state: State, start: float, timeout: float, key: str) -> float:
    """A timeout that is lowered during a wait counts from then, if that ends the wait sooner.

    So no client loses its work without notice.
    """
    changes = [(at, c) for at, c in state.timeout_changes if c.key == key and at > start]
    if not changes:
        return start
    multiple = timeout / (changes[-1][1].after or timeout)
    end = start + multiple * (changes[0][1].before or 0)
    for at, change in changes:
        length = multiple * (change.after or 0)
        end = max(start + length, min(end, at + length))
    return end - timeout


def reconnected_by(state: State, timeout: float) -> float:
    return state.returned_at + min(timeout, RECONNECT_SECONDS)


def deadline_of(
    state: State, name: str, deadline: float, timeout: float, attendance: Attendance
) -> float:
    """Until when a step that needs no quorum waits for this client."""
    if attendance.is_revoked(name):
        return float("-inf")
    if attendance.is_given_up(state, name) or (state.is_hurried and attendance.is_away(name)):
        # The clients of a coordinator that has just started, or come back, are still connecting.
        returned_at = max(state.started_at, state.returned_at)
        return min(deadline, returned_at + min(timeout, RECONNECT_SECONDS))
    return deadline


def named(names: Iterable[str], attendance: Attendance) -> str:
    def labelled(name: str) -> str:
        if attendance.is_revoked(name):
            return f"{name} (revoked)"
        if attendance.has_expired(name):
            return f"{name} (invite expired)"
        return f"{name} (not connected)" if attendance.is_away(name) else name

    return listed(map(labelled, names))
