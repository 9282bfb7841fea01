"""How the run was last served, from which `fedgant invite` tells the operator what to type."""

import json
from pathlib import Path

from pydantic import ValidationError

from fedgant.common.files import write_atomically
from fedgant.server.logic.events import Record


class ServeCommand(Record):
    """The command line with which a run was last served."""

    directory: str
    arguments: tuple[str, ...]
    """Those of `serve`, but for --out and the ones below."""
    listen: str | None
    """None for `fedgant run`."""
    insecure: bool = False
    listen_tls: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None

    @classmethod
    def read(cls, path: Path) -> "ServeCommand | None":
        """Reads the stored command. It is only advice, so an unreadable one gives None."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            return None

    def write(self, path: Path) -> None:
        write_atomically(path, json.dumps(self.model_dump(), indent=2).encode(), secret=True)
