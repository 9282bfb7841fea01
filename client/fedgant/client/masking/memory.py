"""What a client remembers of its masked rounds, so that no restart lets it mask twice."""

import json
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict

from fedgant.client.masking.attempt import Attempt
from fedgant.common.errors import InputError
from fedgant.common.files import sha256, write_atomically


class _Kept(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    last_round: int = 0
    """The latest that it has begun."""
    models: dict[str, int] = {}
    """For each model from which it has masked a diff, the round."""
    attempt: Attempt | None = None


class Memory:
    """One client's, in one run. The first line of its file is the hash of the rest."""

    def __init__(self, folder: Path, run_id: str, name: str) -> None:
        self._path = folder / f"masking-{sha256(json.dumps([run_id, name]).encode())[:16]}"
        self.kept = self._read() if self._path.exists() else _Kept()

    def _read(self) -> _Kept:
        digest, _, content = self._path.read_bytes().partition(b"\n")
        if digest == sha256(content).encode():
            with suppress(ValueError):
                return _Kept.model_validate_json(content)
        raise InputError(
            f"{self._path} is damaged, so this client cannot tell what it has masked already. "
            "Move it away and rejoin once the run has gone on to a later round."
        )

    def save(self) -> None:
        content = self.kept.model_dump_json().encode()
        write_atomically(self._path, sha256(content).encode() + b"\n" + content, secret=True)

    def forget_secrets(self) -> None:
        if self.kept.attempt:
            self.kept.attempt = None
            self.save()
