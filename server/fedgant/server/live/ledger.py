"""The live state of a run: the one place where it changes, and where others wait for that."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from fedgant.common.wire.network import SILENCE_SECONDS
from fedgant.server.live.clock import ServingClock
from fedgant.server.live.contacts import Contacts
from fedgant.server.live.transfers import RESUME_SECONDS, Transfers
from fedgant.server.logic.amendments import due_to_invites
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import (
    BundleAveraged,
    BundleClosed,
    BundleOpened,
    DeadlinesMoved,
    EvaluationClosed,
    Event,
    RoundClosed,
)
from fedgant.server.logic.state import State
from fedgant.server.logic.tasks import task_for
from fedgant.server.logic.transitions import apply
from fedgant.server.storage.folders import RunFolder

Observer = Callable[[Event, State, State], None]
"""Is told each event once it is stored, with the state before and after. It must not raise."""

REPLACEMENT_SECONDS = 15.0
"""How long after a revocation round 1 waits for an invite in its place."""
_DRIFT_SECONDS = 5.0
"""How far the stored times may stray from the system's clock."""


class Presence:
    """Which clients are alive. It is kept in memory only."""

    def __init__(self, clock: ServingClock) -> None:
        self._clock = clock
        self._heard_at: dict[str, float] = {}
        self._lost_at: dict[str, float] = {}
        self.departed: set[str] = set()
        """Those that said that they were leaving."""
        self.extra_seconds = 0.0
        """By how much a heartbeat, and so the silence that counts as a loss, is made longer."""

    def note_alive(self, name: str) -> None:
        self._heard_at[name] = self._clock.seconds()

    def note_lost(self, name: str) -> None:
        self._heard_at.pop(name, None)
        self._lost_at[name] = self._clock.seconds()

    def connected(self) -> set[str]:
        since = self._clock.seconds() - SILENCE_SECONDS - self.extra_seconds
        return {name for name, at in self._heard_at.items() if at > since}

    def silent_for(self, name: str) -> float:
        return self._clock.seconds() - self._heard_at.get(name, self._lost_at.get(name, 0))

    def may_not_have_noticed(self, name: str) -> bool:
        """Whether a client has lately fallen silent, with no sign that its connection closed."""
        return name in self._heard_at and self.silent_for(name) < RESUME_SECONDS

    def all_heard_since(self, names: Iterable[str], moment: float) -> bool:
        return all(self._heard_at.get(name, moment) > moment for name in names)


class Ledger:
    """Stores each event, applies it, and tells the observers and whoever is waiting.

    It is used from the event loop alone. `record` never yields, so check-then-record cannot race.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.state = folder.store.load()
        self.clock = ServingClock()
        self._epoch = time.time()
        """The Unix time at which the clock would have read 0, had it never stood still."""
        self.presence = Presence(self.clock)
        self.contacts = Contacts(self.clock)
        self.transfers = Transfers(self.clock)
        self._withdrawn = folder.invite_list.attendance(None).withdrawn
        self._withdrawn_at = -math.inf
        self.observers: list[Observer] = []
        self.version = 0
        """Rises with every change, be it an event or not."""
        self._bytes_down = 0
        self._changed = asyncio.Event()
        self._tasks_changed = defaultdict[str, asyncio.Event](asyncio.Event)

    def now(self) -> float:
        """The Unix time for events and deadlines. It leaps only when the deadlines do."""
        return self._epoch + self.clock.seconds()

    def follow_system_clock(self) -> None:
        """Moves the deadlines by any time in which the coordinator was not serving.

        A clock that is set forward looks the same from here, and one set back is the reverse.
        """
        now = self.now()
        if abs(drift := time.time() - now) > _DRIFT_SECONDS:
            self._epoch += drift
            self.record(DeadlinesMoved(seconds=drift, at=now + drift))

    def follow_invites(self) -> None:
        """Records which seated clients have had their invites revoked, or have got new ones."""
        invited = self.folder.invite_list.attendance(connected=None)
        for event in due_to_invites(self.state, invited, self.now()):
            self.record(event)

    def record(self, event: Event) -> None:
        """Stores an event, and then applies it. It is on disk before anybody can see its effect."""
        if isinstance(event, RoundClosed):
            filled = {"bytes_down": self._bytes_down, "at": self.now()}
            event, self._bytes_down = event.model_copy(update=filled), 0
        elif isinstance(event, EvaluationClosed | BundleOpened | BundleAveraged | BundleClosed):
            event = event.model_copy(update={"at": self.now()})
        before, after = self.state, apply(self.state, event)
        self.folder.store.append(event)
        self.state = after
        for observer in self.observers:
            observer(event, before, after)
        if len(after.amendments) > len(before.amendments):
            while self._tasks_changed:
                self._tasks_changed.popitem()[1].set()
        # An event that names a client changes the task of no other.
        names = [name] if (name := getattr(event, "name", None)) else list(self._tasks_changed)
        for name in names:
            if name in self._tasks_changed and task_for(before, name) != task_for(after, name):
                self._tasks_changed.pop(name).set()
        self.notify()

    def count_download(self, size: int) -> None:
        """Adds bytes to the next round to close, whose closing event stores their sum."""
        # A client that has pulled a model to test it trains from that copy.
        if self.state.open_round or self.state.open_tests:
            self._bytes_down += size

    def attendance(self) -> Attendance:
        attendance = self.folder.invite_list.attendance(self.presence.connected()).under(self.state)
        if attendance.withdrawn - self._withdrawn:
            self._withdrawn_at = self.clock.seconds()
        self._withdrawn = attendance.withdrawn
        is_recent = self.clock.seconds() - self._withdrawn_at < REPLACEMENT_SECONDS
        away = filter(attendance.is_away, self.state.clients if self.state.retraining else ())
        patience = self.state.settings.federation.round_timeout
        return replace(
            attendance,
            may_be_replaced=is_recent and bool(self._withdrawn),
            transferring=set(self.transfers.under_way(self.state)),
            long_away={name for name in away if self.presence.silent_for(name) > patience},
        )

    def notify(self) -> None:
        """Wakes all who wait for a change."""
        self.version += 1
        self._changed.set()
        self._changed = asyncio.Event()

    async def changed(self, within: float) -> None:
        """Returns at the next change, or after `within` seconds."""
        await _wait_for(self._changed, within)

    async def task_changed(self, name: str, within: float) -> None:
        """Returns when this client's task changes or the run is amended, or after `within` seconds.

        Waking every client at every change would take time in the square of their number.
        """
        await _wait_for(self._tasks_changed[name], within)


async def _wait_for(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
