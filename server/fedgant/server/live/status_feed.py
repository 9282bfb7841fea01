"""A live run's status, for the progress display and for callers that ask or watch."""

import asyncio
import time
from collections.abc import AsyncIterator

from fedgant.common.documents.status import Progress, RunStatus
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.status import run_status

_PAUSE_SECONDS = 0.1
_LOAD = 0.02
"""The part of its time that the coordinator spends on one watcher of a large run."""
_REFRESH_SECONDS = 1.0
"""Time left, and who has fallen silent, change without any event."""


class StatusFeed:
    """Gives a live run's status, once or as it changes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._scoring: Progress | None = None

    def show_scoring(self, progress: Progress) -> None:
        self._scoring = progress
        self._ledger.notify()

    def now(self) -> RunStatus:
        return run_status(self._ledger.state, time.time(), self._ledger.attendance(), self._scoring)

    async def changes(self) -> AsyncIterator[RunStatus]:
        """The status now and as it changes, until the run is over. Bursts are merged."""
        last = None
        while True:
            seen, start = self._ledger.version, time.thread_time()
            status = self.now()
            cost = time.thread_time() - start
            if status != last:
                yield (last := status)
            if status.is_over:
                return
            await asyncio.sleep(max(_PAUSE_SECONDS, cost / _LOAD))
            if self._ledger.version == seen:
                await self._ledger.changed(within=_REFRESH_SECONDS)
