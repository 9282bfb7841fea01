"""The file by which a live coordinator shares its observations with those who read its folder."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedgant.common.files import write_atomically
from fedgant.server.logic.observations import Observations

FRESH_SECONDS = 20.0
"""An older one is from a coordinator that was killed or suspended."""


@dataclass(frozen=True)
class LiveFile:
    """It is no part of the run: nothing is resumed from it, and it may be deleted at any time."""

    at: float
    away: frozenset[str]
    observed: Observations

    @staticmethod
    def read(path: Path, now: float) -> "LiveFile | None":
        try:
            found = _adapter().validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None
        return found if abs(now - found.at) < FRESH_SECONDS else None

    def write(self, path: Path) -> None:
        write_atomically(path, _adapter().dump_json(self), durable=False)


@cache
def _adapter() -> TypeAdapter[LiveFile]:
    return TypeAdapter(LiveFile)
