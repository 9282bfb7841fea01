"""The live state of a run: the one place where it changes, and where others wait for that."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator

from fedgant.common.documents.status import Progress, RunStatus
from fedgant.server.live.log import Logbook
from fedgant.server.live.presence import Presence
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import Event, RoundClosed
from fedgant.server.logic.state import apply
from fedgant.server.logic.status import run_status
from fedgant.server.logic.tasks import task_for
from fedgant.server.presentation.tensorboard import LiveEvents
from fedgant.server.storage.folders import RunFolder

_WATCH_PAUSE_SECONDS = 0.1
_WATCH_LOAD = 0.02
"""The part of its time that the coordinator spends on one watcher of a large run."""
_WATCH_REFRESH_SECONDS = 1.0
"""Time left, and who has fallen silent, change without any event."""


class Ledger:
    """Used from the event loop alone. `record` never yields, so check-then-record cannot race."""

    def __init__(self, folder: RunFolder, logbook: Logbook) -> None:
        self.folder = folder
        self.logbook = logbook
        self.state = folder.store.load()
        self.presence = Presence()
        self.bytes_down = 0
        """Of the models pulled in this round."""
        self._live_events = LiveEvents(folder.events, lambda text: self.log(None, text))
        self._scoring: Progress | None = None
        self._changed = asyncio.Event()
        self._tasks_changed = defaultdict[str, asyncio.Event](asyncio.Event)

    def record(self, event: Event) -> None:
        """The event is on disk before anybody can see its effect."""
        state = apply(self.state, event)
        self.folder.store.append(event)
        self.logbook.write_event(event, self.state, state)
        before, self.state = self.state, state
        if isinstance(event, RoundClosed):
            self._live_events.catch_up(state)
        # An event that names a client changes the task of no other.
        names = [event.name] if hasattr(event, "name") else list(self._tasks_changed)
        for name in names:
            if name in self._tasks_changed and task_for(before, name) != task_for(state, name):
                self._tasks_changed.pop(name).set()
        self.notify()

    def log(self, client: str | None, text: str) -> None:
        self.logbook.write(len(self.state.rounds), client, text)

    def attendance(self) -> Attendance:
        return self.folder.invite_list.attendance(self.presence.connected(time.time()))

    def show_scoring(self, progress: Progress) -> None:
        self._scoring = progress
        self.notify()

    def status(self) -> RunStatus:
        return run_status(self.state, time.time(), self.attendance(), self._scoring)

    async def statuses(self) -> AsyncIterator[RunStatus]:
        """The status now and as it changes, until the run is over. Bursts are merged."""
        last = None
        while True:
            next_change, start = self._changed, time.thread_time()
            status = self.status()
            cost = time.thread_time() - start
            if status != last:
                yield (last := status)
            if status.is_over:
                return
            await asyncio.sleep(max(_WATCH_PAUSE_SECONDS, cost / _WATCH_LOAD))
            if not next_change.is_set():
                await self.changed(within=_WATCH_REFRESH_SECONDS)

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, within: float) -> None:
        """Returns at the next change, or after `within` seconds."""
        await _wait_for(self._changed, within)

    async def task_changed(self, name: str, within: float) -> None:
        """Waking every client at every change would take time in the square of their number."""
        await _wait_for(self._tasks_changed[name], within)


async def _wait_for(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
