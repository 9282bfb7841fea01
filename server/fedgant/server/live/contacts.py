"""What the clients' heartbeats tell of them. All of it is their own word, so it is bounded here."""

from dataclasses import dataclass, replace

from fedgant.server.live.clock import ServingClock
from fedgant.server.logic.observations import Contact
from fedgant.server.logic.tasks import Task

STATES = {
    "WAIT": "waiting",
    "COUNT": "counting",
    "AUDITION": "auditioning",
    "TRAIN": "training",
    "EVALUATE": "testing",
    "SOLO": "retraining",
    "RETRAIN": "retraining",
    "TEST": "testing",
    "COLLECT": "collecting",
    "ABANDON": "waiting",
}

_MOST_DEVICE_CHARACTERS = 60
_MOST_IMAGES_PER_SECOND = 1e9
_LEAST_SECONDS_FOR_A_PACE = 15.0
"""Progress is seen only at heartbeats, which would make up too much of a shorter time."""


@dataclass(frozen=True)
class Stated:
    """What a client says of its own work."""

    device: str = ""
    progress: float | None = None
    images_per_second: float | None = None


class Contacts:
    """Each client's latest heartbeat. It is kept in memory only."""

    def __init__(self, clock: ServingClock) -> None:
        self._clock = clock
        self.latest: dict[str, Contact] = {}
        self._tasks: dict[str, Task] = {}
        self._first_progress: dict[str, tuple[float, float]] = {}

    def note_heartbeat(self, name: str, stated: Stated, now: float) -> None:
        before = self.latest.get(name, Contact(now))
        device = "".join(filter(str.isprintable, stated.device[:_MOST_DEVICE_CHARACTERS]))
        speed, progress = stated.images_per_second, stated.progress
        # NaN fails each comparison.
        speed = speed if speed and 0 < speed <= _MOST_IMAGES_PER_SECOND else None
        progress = progress if progress is not None and 0 <= progress <= 1 else None
        end = before.ends_at if progress == before.progress else self._end(name, progress, now)
        self.latest[name] = Contact(now, before.state, device.strip() or None, speed, progress, end)

    def note_task(self, name: str, task: Task) -> None:
        """Progress is of the task that the client knew, so it lapses with any other."""
        if self._tasks.get(name) == task:
            return
        self._tasks[name] = task
        self._first_progress.pop(name, None)
        state = "masking" if task.masking_stage not in ("", "keys") else STATES[task.kind]
        self.latest[name] = replace(self.latest[name], state=state, progress=None, ends_at=None)

    def _end(self, name: str, progress: float | None, now: float) -> float | None:
        """The pace counts from the first progress, since a download or a warm-up comes before."""
        seconds = self._clock.seconds()
        since, first = self._first_progress.get(name, (seconds, 1.0))
        if not progress or progress <= first:
            self._first_progress[name] = seconds, progress or 1.0
            return None
        if seconds - since < _LEAST_SECONDS_FOR_A_PACE:
            return None
        return now + (1 - progress) * (seconds - since) / (progress - first)
