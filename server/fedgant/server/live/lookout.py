"""Logs what changes without an event: who is connected or invited, and a wait that drags on."""

import time

from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.attendance import Attendance

_REMINDER_SECONDS = 60.0


class Lookout:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._before = ledger.attendance()
        self._lost: set[str] = set()
        self._wait, self._wait_since = "", 0.0

    def note_attendance(self, now: Attendance) -> None:
        before, self._before = self._before, now
        if now == before:
            return
        log, was, is_now = self._ledger.log, before.connected or set(), now.connected or set()
        for name in sorted(set(now.expected) - set(before.expected)):
            log(name, "Invited")
        for name in sorted(set(before.expected) - set(now.expected)):
            log(name, "Its invite is revoked")
        for name in sorted(was - is_now):
            self._lost.add(name)
            log(name, "Not connected any more")
        for name in sorted(self._lost & is_now):
            self._lost.remove(name)
            log(name, "Connected again")
        self._ledger.notify()

    def note_wait(self, reason: str) -> None:
        if reason != self._wait:
            self._wait, self._wait_since = reason, time.monotonic()
        elif time.monotonic() - self._wait_since > _REMINDER_SECONDS:
            self._wait_since = time.monotonic()
            self._ledger.log(None, f"Still waiting for {reason}")
