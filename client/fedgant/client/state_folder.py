"""What a client must not lose: a diff that is not yet acknowledged, and its results."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedgant.common.errors import InputError
from fedgant.common.files import exclusive, write_atomically
from fedgant.proto import coordinator_pb2 as pb


@dataclass(frozen=True)
class Outgoing:
    diff: bytes
    epoch_losses: list[float]
    base_accuracy: float


def default_state_path(run_id: str, name: str) -> Path:
    """Both come from the network, so only a harmless part of each reaches the path."""
    run, client = (re.sub(r"[^A-Za-z0-9]+", "-", text)[:32].strip("-") for text in (run_id, name))
    digest = hashlib.sha256(name.encode()).hexdigest()[:6]
    return Path("fedgant-client", run or "run", f"{client or 'client'}-{digest}")


class StateFolder:
    def __init__(self, path: Path, run_id: str) -> None:
        self.path = path
        self._run_id = run_id
        self._owner = path / "run-id"
        self._unsent = path / "unsent-diff"
        self._model = path / "model.safetensors"
        self._report = path / "report.json"

    @contextmanager
    def claimed(self) -> Iterator["StateFolder"]:
        with exclusive(self.path / "lock", self.path, "client", "--state"):
            is_ours = self._owner.exists() and self._owner.read_text() == self._run_id
            if not is_ours and (self._model.exists() or self._report.exists()):
                raise InputError(
                    f"{self.path} holds another run's results. Choose another --state."
                )
            write_atomically(self._owner, self._run_id.encode())
            yield self

    def hold_unsent(self, name: str, task: pb.Task, outgoing: Outgoing) -> None:
        """One line of JSON, then the diff, so that a single rename commits both."""
        header = [self._purpose(name, task), outgoing.epoch_losses, outgoing.base_accuracy]
        write_atomically(self._unsent, json.dumps(header).encode() + b"\n" + outgoing.diff)

    def find_unsent(self, name: str, task: pb.Task) -> Outgoing | None:
        if not self._unsent.exists():
            return None
        with self._unsent.open("rb") as file:
            purpose, epoch_losses, base_accuracy = json.loads(file.readline())
            if purpose != self._purpose(name, task):
                return None
            return Outgoing(file.read(), epoch_losses, base_accuracy)

    def drop_unsent(self) -> None:
        self._unsent.unlink(missing_ok=True)

    def save_results(self, model: bytes, report: bytes) -> None:
        write_atomically(self._model, model)
        write_atomically(self._report, report)
        self.drop_unsent()

    def _purpose(self, name: str, task: pb.Task) -> list[object]:
        return [self._run_id, name, task.round, task.model]
