"""Where everything lies in a result's folder and in a run folder, and who may write there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from fedgant.common.files import InUseError, close_to_others, exclusive, is_locked
from fedgant.common.metrics import METRICS, Metric
from fedgant.server.storage.blobs import Blobs
from fedgant.server.storage.invite_list import InviteList
from fedgant.server.storage.store import Store

_EDIT_SECONDS = 30.0
"""How long a coordinator that starts waits for a command that is adding an event."""


class ResultsFolder:
    """The paths of one result's files."""

    def __init__(self, path: Path, below: str = "") -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.report = (own := path / below) / "report.json"
        self.signature = own / "report.sig"
        self.rounds_table = own / "rounds.csv"
        self.contributions_table = own / "contributions.csv"
        self.page = own / "report.html"
        self.workbook = own / "report.xlsx"
        self.evaluation_curves = own / "evaluation.png"
        self.record = own / "evidence" / "record.json"
        self.labels = own / "evidence" / "labels.safetensors"
        self.generator = path / "gant" / "generator.safetensors"
        self.test_set = path / "gant" / "test_set.safetensors"

    @property
    def whole(self) -> "ResultsFolder":
        """In a run that hides class counts: the same result with them, for the coordinator."""
        return ResultsFolder(self.path, below="confidential")

    def curves(self, metric: Metric) -> Path:
        return self.page.with_name(f"{metric.name}.png")

    def logits(self, index: int) -> Path:
        """The path of a client's logits, by its place in the report. A name is never a path."""
        return self.record.with_name(f"logits-{index + 1}.safetensors")

    def fold_reports(self, index: int) -> Path:
        """The same for its reports on the retrained models."""
        return self.record.with_name(f"reports-{index + 1}.safetensors")

    @property
    def results(self) -> list[Path]:
        return [self.model, self.report, self.rounds_table, self.contributions_table]

    @property
    def presentation(self) -> list[Path]:
        """The files that are drawn from the report, and can be drawn again."""
        return [self.page, self.workbook, *map(self.curves, METRICS), self.evaluation_curves]

    @property
    def confidential(self) -> list[Path]:
        """The files that reveal the shared samples."""
        return [self.generator, self.test_set]

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()


class RunFolder(ResultsFolder):
    """A run's folder: its first result, and the coordinator's state, invites and log."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.rescored = path / "rescored"
        self.clients = path / "clients"
        self.store = Store(path / "state" / "run.sqlite")
        self.blobs = Blobs(path / "state" / "files")
        self.log = path / "coordinator.log"
        self.tensorboard_file = path / "tensorboard" / "events.out.tfevents.fedgant"
        self.invite_list = InviteList(path / "state" / "access" / "invites.json")
        self.worker_invite_list = InviteList(path / "state" / "access" / "workers.json")
        self.server_key = path / "state" / "access" / "server.pem"
        self.signing_key = path / "state" / "access" / "signing-key.pem"
        self.key_fingerprint = path / "state" / "key-fingerprint"
        self.serving = path / "state" / "serving.json"
        self.live_file = path / "state" / "live.json"
        self.stop_request = path / "state" / "stop"
        self.purge_mark = path / "state" / "purged"
        self._lock_path = path / "state" / "lock"

    @property
    def holds_run(self) -> bool:
        return self.store.path.is_file()

    @property
    def is_purged(self) -> bool:
        """Whether `fedgant purge` has begun to delete the clients' files."""
        return self.purge_mark.exists()

    @classmethod
    def holding(cls, results: Path) -> "RunFolder | None":
        """The run that a result lies in. An export has none."""
        parent = results.resolve().parent
        places = [results, parent.parent] if parent.name == "rescored" else [results]
        return next((run for run in map(cls, places) if run.holds_run), None)

    def amend_request(self, name: str) -> Path:
        return self.path / "state" / f"amend-{name}"

    def amend_requests(self) -> list[Path]:
        return sorted(self._lock_path.parent.glob("amend-*"))

    def rescorings(self) -> list[ResultsFolder]:
        numbered = [path for path in self.rescored.glob("*") if path.name.isdecimal()]
        return [ResultsFolder(path) for path in sorted(numbered, key=lambda path: int(path.name))]

    def is_in_use(self) -> bool | None:
        """Whether a coordinator has the folder. None for a user who may not take the lock."""
        if not self._lock_path.parent.is_dir():
            return False
        try:
            return is_locked(self._lock_path)
        except OSError:
            return None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other coordinators out. A reader, even a suspended one, cannot prevent that."""
        lock = self._lock_path
        # No reader touches this first lock, so it makes replacing the second one safe.
        with self._claim(patience=1 if self.is_in_use() else _EDIT_SECONDS):
            if self.is_in_use() is False and is_locked(lock, shared=False):
                lock.unlink()
            with exclusive(lock, self.path, "coordinator", "--out"):
                self.blobs.prepare()
                close_to_others([*self.path.glob("state/files/*"), *self.confidential])
                yield

    @contextmanager
    def unless_in_use(self) -> Iterator[bool]:
        """Yields whether the store may be added to, for a moment.

        The folder does not count as in use meanwhile, so a coordinator that starts still finds its
        run here, and waits.
        """
        with ExitStack() as stack:
            is_free = False
            if not self.is_in_use():
                with suppress(InUseError):
                    stack.enter_context(self._claim(patience=0))
                    is_free = not self.is_in_use()
            yield is_free

    def _claim(self, patience: float) -> AbstractContextManager[None]:
        lock = self._lock_path.with_name("claim")
        return exclusive(lock, self.path, "coordinator", "--out", patience)
