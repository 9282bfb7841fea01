"""A live run's status, for the progress display and for callers that ask or watch."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable

from fedgant.common.documents.status import Progress, RunStatus
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.status import run_status

_PAUSE_SECONDS = 0.1
_LOAD = 0.02
"""The part of its time that the coordinator spends on following a large run."""
_REFRESH_SECONDS = 1.0
"""Time left, and who has fallen silent, change without any event."""


class StatusFeed:
    """Gives a live run's status, once or as it changes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._scoring: Progress | None = None
        self._wait: str | None = None
        self._last: RunStatus | None = None

    def show_scoring(self, progress: Progress) -> None:
        self._scoring = progress
        self._ledger.notify()

    def show_wait(self, reason: str | None) -> None:
        """Says what holds up the run's next step, until it is called with None."""
        self._wait = reason
        self._ledger.notify()

    def now(self) -> RunStatus:
        ledger = self._ledger
        self._last = run_status(
            ledger.state, ledger.now(), ledger.attendance(), self._scoring, earlier=self._last
        )
        if self._wait:
            return self._last.model_copy(update={"waiting_for": self._wait, "deadline": None})
        return self._last

    async def changes(self, pause: Callable[[], float] = lambda: 0) -> AsyncIterator[RunStatus]:
        """The status now and as it changes, until the run is over. Bursts are merged.

        After each, it waits for at least as many seconds as `pause` then gives.
        """
        last = None
        while True:
            seen, start = self._ledger.version, time.thread_time()
            status = self.now()
            cost = time.thread_time() - start
            if status != last:
                yield (last := status)
            if status.is_over:
                return
            await self._rest(max(cost / _LOAD, pause()))
            if self._ledger.version == seen:
                await self._ledger.changed(within=_REFRESH_SECONDS)

    async def _rest(self, seconds: float) -> None:
        """Sleeps, but not beyond the run's end, which must be told before the coordinator exits."""
        for _ in range(max(1, round(seconds / _PAUSE_SECONDS))):
            await asyncio.sleep(_PAUSE_SECONDS)
            if self._ledger.state.phase in ("done", "failed"):
                return
