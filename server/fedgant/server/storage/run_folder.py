"""Where everything lies in a run folder, and who may write there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedgant.common.files import exclusive
from fedgant.server.storage.blobs import Blobs
from fedgant.server.storage.store import Store


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.report = path / "report.json"
        self.rounds_table = path / "rounds.csv"
        self.contributions_table = path / "contributions.csv"
        self.generator = path / "gant" / "generator.safetensors"
        self.test_set = path / "gant" / "test_set.safetensors"
        self.store = Store(path / "state" / "run.sqlite")
        self.blobs = Blobs(path / "state" / "files")
        self._lock_path = path / "state" / "lock"

    @property
    def holds_run(self) -> bool:
        return self.store.path.is_file()

    @property
    def results(self) -> list[Path]:
        return [self.model, self.report, self.rounds_table, self.contributions_table]

    def is_in_use(self) -> bool | None:
        """Whether a coordinator has the folder. None for a user who may not take the lock."""
        try:
            with filelock.FileLock(self._lock_path, blocking=False):
                return False
        except filelock.Timeout:
            return True
        except OSError:
            return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        with exclusive(self._lock_path, self.path, "coordinator", "--out"):
            self.blobs.prepare()
            yield
