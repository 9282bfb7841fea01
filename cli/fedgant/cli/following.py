"""Reading a run's status from a coordinator or a folder, and following it through outages.

Each source imports its own code, since imports are most of the time that `fedgant status` takes.
"""

import contextlib
import difflib
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError, InputError, UnreachableError
from fedgant.common.wire.invite import is_invite
from fedgant.common.wire.network import DEFAULT_PORT

if TYPE_CHECKING:
    from fedgant.server.live.folder_status import FolderStatus
    from fedgant.server.storage.folders import RunFolder

_FOLDER_POLL_SECONDS = 0.5
_RETRY_SECONDS = 0.5, 5.0
"""The first pause before dialling again, and the longest."""


class _NoRunError(InputError, UnreachableError):
    """A mistake, unless the run has yet to be started."""


@dataclass(frozen=True)
class Update:
    status: RunStatus | None
    """The latest that is known."""
    lost: str = ""
    """In words, while the coordinator cannot be reached."""


class Source(ABC):
    """Where a status comes from. Several threads may use it at once."""

    def __init__(self) -> None:
        self._closed = threading.Event()

    @property
    def folder(self) -> "RunFolder | None":
        return None

    @abstractmethod
    def now(self, brief: bool = True, site: str = "") -> RunStatus:
        """The status, with the figures of `site` in every round however large that is."""

    @abstractmethod
    def round(self, number: int) -> RunStatus:
        """The status with only this round, in full."""

    @abstractmethod
    def statuses(self, brief: bool) -> Generator[RunStatus, None, None]:
        """The status now, and then each change until the run is over or this is closed."""

    def close(self) -> None:
        self._closed.set()

    def follow(self, patient: bool = False, brief: bool = True) -> Generator[Update, None, None]:
        """Like `statuses`, but it outlasts the coordinator's absences.

        A `patient` one also waits for a run that has not begun, or that has failed.
        """
        update, (pause, longest) = Update(None), _RETRY_SECONDS
        while True:
            try:
                with contextlib.closing(self.statuses(brief)) as statuses:
                    for status in statuses:
                        pause = longest if status.is_over else _RETRY_SECONDS[0]
                        if update != Update(status):
                            yield (update := Update(status))
                if (last := update.status) and last.is_over and not (patient and last.error):
                    return
            except UnreachableError as error:
                if not (update.status or patient):
                    raise
                if update.lost != str(error):
                    yield (update := Update(update.status, str(error)))
            if self._closed.wait(pause):
                return
            pause = min(2 * pause, longest)


class _Coordinator(Source):
    def __init__(self, target: str) -> None:
        from fedgant.common.wire.channel import Destination

        super().__init__()
        self._target = target
        self._answered = threading.Event()
        Destination.parse(target).address.check_diallable()

    def now(self, brief: bool = True, site: str = "") -> RunStatus:
        from fedgant.common.wire.watching import get

        return get(self._target, brief=brief, site=site)

    def round(self, number: int) -> RunStatus:
        from fedgant.common.wire.watching import get

        return get(self._target, round_number=number)

    def statuses(self, brief: bool) -> Generator[RunStatus, None, None]:
        from fedgant.common.wire.watching import watch

        return watch(self._target, brief, self._closed, self._answered)


class _Folder(Source):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._reader: FolderStatus | None = None
        self._lock = threading.Lock()

    @property
    def folder(self) -> "RunFolder | None":
        with contextlib.suppress(UnreachableError), self._reading() as reader:
            return reader.folder
        return None

    @contextlib.contextmanager
    def _reading(self) -> Iterator["FolderStatus"]:
        from fedgant.server.live.folder_status import FolderStatus

        with self._lock:
            # A reader does not outlast its error.
            earlier, self._reader = self._reader, None
            reader = earlier or FolderStatus(_run_in(self._path))
            try:
                yield reader
            except FedgantError as error:
                # Another run may have taken the folder. A lasting fault stops the next reader too.
                raise UnreachableError(str(error)) if earlier else error from None
            self._reader = reader

    def now(self, brief: bool = True, site: str = "") -> RunStatus:
        with self._reading() as reader:
            return reader.now(brief, site)

    def round(self, number: int) -> RunStatus:
        with self._reading() as reader:
            status = reader.round(number)
        if not status.rounds:
            raise InputError(f"Round {number} has not started.")
        return status

    def statuses(self, brief: bool) -> Generator[RunStatus, None, None]:
        self._turn_to_live_run()
        yield (last := self.now(brief))
        while not (last.is_over or self._closed.wait(_FOLDER_POLL_SECONDS)):
            if last.unattended:
                self._turn_to_live_run()
            if (status := self.now(brief)) != last:
                yield (last := status)

    def _turn_to_live_run(self) -> None:
        """In a folder of runs, one that stands still may have been given up for another."""
        with self._lock:
            newest = _run_in(self._path)
            if self._reader and newest.path != self._reader.folder.path and newest.is_in_use():
                self._reader = None


def open_source(target: str) -> Source:
    """The source for an address, an invite, a run folder or a folder of runs."""
    if Path(target).is_dir():
        return _Folder(Path(target))
    if not is_invite(target) and "://" not in target and ("/" in target or ":" not in target):
        _check_is_no_folder_name(target)
    return _Coordinator(target)


def _check_is_no_folder_name(target: str) -> None:
    """Refuses a target without a port unless it is a host's name, so that a slip is not dialled."""
    from fedgant.server.storage.lookup import runs_below

    path, meant = Path(target), ""
    with contextlib.suppress(OSError):
        runs = {
            run.path.name: run.path for run in runs_below(Path("runs")) + runs_below(path.parent)
        }
        for name in difflib.get_close_matches(path.name, runs, n=1, cutoff=0.8):
            meant = f" Did you mean {runs[name]}?"
    if "/" in target:
        raise InputError(
            f"There is no folder {target}.{meant} Give a run folder, an invite or HOST:PORT."
        )
    if meant or not _may_be_a_host(target):
        raise InputError(
            f"There is no folder {target}.{meant} Give a run folder or an invite or, if this is a "
            f"host, add its port, as in {target}:{DEFAULT_PORT}."
        )


def _may_be_a_host(name: str) -> bool:
    # A name with a domain may be known only to a proxy.
    if "." in name:
        return True
    try:
        # The resolver would take a date for an IP address.
        return not name.isdecimal() and bool(socket.getaddrinfo(name, None))
    except (OSError, ValueError):
        return False


def _run_in(path: Path) -> "RunFolder":
    from fedgant.server.storage.folders import RunFolder

    if (folder := RunFolder(path)).holds_run:
        return folder
    from fedgant.server.storage.lookup import runs_below

    if not (runs := runs_below(path)):
        raise _NoRunError(f"There is no run in {path}. Give the folder that a run wrote to.")
    return runs[0]
