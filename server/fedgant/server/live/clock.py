"""The time for which the coordinator has been serving, by which all its waits are measured."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_TICK_SECONDS = 0.25
_LONGEST_GAP_SECONDS = 1.0
"""The most that counts between two ticks. For the rest, no call could have been answered."""


class ServingClock:
    """Stands still while the process is stopped, its host sleeps or its event loop is blocked.

    The system's monotonic clock runs on through most of those.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def seconds(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, _LONGEST_GAP_SECONDS)
        return self._seconds

    def keep_ticking(self) -> None:
        """Keeps the clock going for as long as this event loop runs."""
        self.seconds()
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self.keep_ticking)

    @asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, by this clock."""
        loop, end = asyncio.get_running_loop(), self.seconds() + seconds
        timer: asyncio.TimerHandle

        def look() -> None:
            nonlocal timer
            if (left := end - self.seconds()) > 0:
                timer = loop.call_later(left, look)
            else:
                cutoff.reschedule(0)

        async with asyncio.timeout(None) as cutoff:
            timer = loop.call_later(seconds, look)
            try:
                yield
            finally:
                timer.cancel()
