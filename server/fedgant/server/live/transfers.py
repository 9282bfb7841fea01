"""Which clients are in the middle of an upload or a download, and how far they have come."""

from dataclasses import dataclass
from typing import Literal

from fedgant.server.live.clock import ServingClock
from fedgant.server.logic.state import State
from fedgant.server.logic.tasks import Task, task_for

Direction = Literal["uploading", "downloading"]

RESUME_SECONDS = 150.0
"""How long a client may take to come back. It takes 90 to notice a link that fails silently."""


@dataclass(frozen=True)
class Transfer:
    direction: Direction
    progress: float
    task: Task
    moved_at: float


class Transfers:
    """Each client's unfinished transfer. It is kept in memory only."""

    def __init__(self, clock: ServingClock) -> None:
        self._clock = clock
        self._latest: dict[str, Transfer] = {}

    def note(self, state: State, name: str, direction: Direction, done: int, size: int) -> None:
        if done < size:
            task, now = task_for(state, name), self._clock.seconds()
            self._latest[name] = Transfer(direction, done / size, task, now)
        else:
            self._latest.pop(name, None)

    def under_way(self, state: State) -> dict[str, Transfer]:
        """Those for a client's present task that have moved lately, even if they are cut now."""
        since = self._clock.seconds() - RESUME_SECONDS
        self._latest = {
            name: transfer
            for name, transfer in self._latest.items()
            if transfer.moved_at > since and transfer.task == task_for(state, name)
        }
        return self._latest
