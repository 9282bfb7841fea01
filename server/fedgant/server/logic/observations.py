"""What only a live coordinator can add to the status. No event has it, and no rule reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fedgant.common.documents.status import Progress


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


UNOBSERVED = Observations()
