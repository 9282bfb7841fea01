"""What only a live coordinator can add to the status. No event has it, and no rule reads it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fedgant.common.documents.status import Progress

_LOST_SECONDS = 20.0
"""A client that restarts, or whose link drops for a moment, is back within this."""
_START_SECONDS = 90.0
"""The same after the coordinator's own start, when it may have to start its clients too."""


@dataclass(frozen=True)
class Contact:
    """A client's latest heartbeat."""

    at: float
    state: str = ""
    """From the task that it was last given."""
    device: str | None = None
    images_per_second: float | None = None
    progress: float | None = None
    ends_at: float | None = None
    """When that task's training will end, at its pace so far."""


@dataclass(frozen=True)
class Disk:
    """In bytes, of the file system that has the run folder."""

    free: int
    size: int


@dataclass(frozen=True)
class Observations:
    contacts: Mapping[str, Contact] = field(default_factory=dict)
    disk: Disk | None = None
    scoring: Progress | None = None
    wait: str | None = None
    """What holds up the run's next step, beyond what the rules know of."""

    def is_long_silent(self, name: str, now: float, started_at: float) -> bool:
        if contact := self.contacts.get(name):
            return now - contact.at > _LOST_SECONDS
        return now - started_at > _START_SECONDS

    def is_transferring(self, name: str) -> bool:
        return name in self.contacts and self.contacts[name].state in ("uploading", "downloading")

    def ends_of(self, names: Iterable[str]) -> dict[str, float]:
        """When the training of each of these clients will end, where that can be told."""
        contacts = {name: self.contacts.get(name) for name in names}
        return {name: c.ends_at for name, c in contacts.items() if c and c.ends_at}


UNOBSERVED = Observations()
