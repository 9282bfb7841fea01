"""A live run's status, for the progress display and for callers that ask or watch."""

import asyncio
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from fedgant.common.documents.status import Progress, RunStatus
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.observations import Disk, Observations
from fedgant.server.logic.status import History, run_status
from fedgant.server.storage.live_file import FRESH_SECONDS, LiveFile

_PAUSE_SECONDS = 0.1
_LOAD = 0.02
"""The part of its time that the coordinator spends on following a large run."""
_REFRESH_SECONDS = 1.0
"""Time left, and who has fallen silent, change without any event."""
_FILE_SECONDS = 2.0
_FILE_LOAD = 0.002


class StatusFeed:
    """Gives a live run's status, once or as it changes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._scoring: Progress | None = None
        self._wait: str | None = None
        self._histories = {brief: History(brief) for brief in (False, True)}

    def show_scoring(self, progress: Progress) -> None:
        self._scoring = progress
        self._ledger.notify()

    def show_wait(self, reason: str | None) -> None:
        """Says what holds up the run's next step, until it is called with None."""
        self._wait = reason
        self._ledger.notify()

    def now(self, brief: bool = False) -> RunStatus:
        ledger = self._ledger
        return run_status(
            ledger.state, ledger.now(), ledger.attendance(), self.observed(), self._histories[brief]
        )

    def observed(self) -> Observations:
        disk = None
        with suppress(OSError):
            usage = shutil.disk_usage(self._ledger.folder.store.path)
            # Some network file systems give no size.
            disk = Disk(usage.free, usage.total) if usage.total else None
        contacts = dict(self._ledger.contacts.latest)
        for name, transfer in self._ledger.transfers.under_way(self._ledger.state).items():
            if contact := contacts.get(name):
                doing, progress = transfer.direction, transfer.progress
                contacts[name] = replace(contact, state=doing, progress=progress, ends_at=None)
        return Observations(contacts, disk, self._scoring, self._wait)

    @contextmanager
    def shared_with_the_folder(self) -> Iterator[None]:
        """Keeps the live file fresh during the block, so that the folder's readers see as much."""
        ledger, loop = self._ledger, asyncio.get_running_loop()
        timer: asyncio.Handle

        def write() -> None:
            nonlocal timer
            start = time.thread_time()
            away = frozenset(ledger.state.clients.keys() - ledger.presence.connected())
            # The run does not need the file, and finds a full disk by itself.
            with suppress(OSError):
                LiveFile(time.time(), away, self.observed()).write(ledger.folder.live_file)
            pause = min((time.thread_time() - start) / _FILE_LOAD, FRESH_SECONDS / 2)
            timer = loop.call_later(max(pause, _FILE_SECONDS), write)

        timer = loop.call_soon(write)
        try:
            yield
        finally:
            timer.cancel()
            with suppress(OSError):
                ledger.folder.live_file.unlink()

    async def changes(
        self, pause: Callable[[], float] = lambda: 0, brief: bool = False
    ) -> AsyncIterator[RunStatus]:
        """The status now and as it changes, until the run is over. Bursts are merged.

        After each, it waits for at least as many seconds as `pause` then gives.
        """
        last = None
        while True:
            seen, start = self._ledger.version, time.thread_time()
            status = self.now(brief)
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
