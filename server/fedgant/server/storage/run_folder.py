"""Where everything lies in a run folder, and who may write there."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedgant.common.files import exclusive
from fedgant.server.storage.blobs import Blobs
from fedgant.server.storage.results_folder import ResultsFolder
from fedgant.server.storage.roster import Roster
from fedgant.server.storage.store import Store


class RunFolder(ResultsFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.rescored = path / "rescored"
        self.clients = path / "clients"
        self.store = Store(path / "state" / "run.sqlite")
        self.blobs = Blobs(path / "state" / "files")
        self.log = path / "coordinator.log"
        self.events = path / "tensorboard" / "events.out.tfevents.fedgant"
        self.roster = Roster(path / "state" / "access" / "invites.json")
        self.worker_roster = Roster(path / "state" / "access" / "workers.json")
        self.server_key = path / "state" / "access" / "server.pem"
        self.serving = path / "state" / "serving.json"
        self.stop_request = path / "state" / "stop"
        self._lock_path = path / "state" / "lock"

    @property
    def holds_run(self) -> bool:
        return self.store.path.is_file()

    @classmethod
    def holding(cls, results: Path) -> "RunFolder | None":
        """The run that a result lies in. An export has none."""
        parent = results.resolve().parent
        places = [results, parent.parent] if parent.name == "rescored" else [results]
        return next((run for run in map(cls, places) if run.holds_run), None)

    def rescorings(self) -> list[ResultsFolder]:
        numbered = [path for path in self.rescored.glob("*") if path.name.isdecimal()]
        return [ResultsFolder(path) for path in sorted(numbered, key=lambda path: int(path.name))]

    def is_in_use(self) -> bool | None:
        """Whether a coordinator has the folder. None for a user who may not take the lock."""
        if not self._lock_path.parent.is_dir():
            return False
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
