"""Where `fedgant status` gets a run's status: a coordinator, or a run folder.

Each imports its own code, since imports are most of the time that the command takes.
"""

import contextlib
import time
from collections.abc import Generator
from pathlib import Path

from fedgant.common.errors import InputError
from fedgant.common.status import RunStatus
from fedgant.common.wire.invite import is_invite

_FOLDER_POLL_SECONDS = 0.5


def statuses(target: str) -> Generator[RunStatus, None, None]:
    """The status now, and then each change until the run is over."""
    path = Path(target)
    if path.is_dir():
        return _from_folder(path)
    if not is_invite(target) and "/" in target and "://" not in target:
        raise InputError(f"There is no folder {target}. Give a run folder, an invite or HOST:PORT.")
    from fedgant.cli.status.asking import ask

    return ask(target)


def _from_folder(path: Path) -> Generator[RunStatus, None, None]:
    from fedgant.server.logic.attendance import UNKNOWN
    from fedgant.server.logic.overview import overview
    from fedgant.server.storage.run_folder import RunFolder

    folder = RunFolder(path)
    if not folder.holds_run:
        from fedgant.server.storage.finding import runs_below

        if not (runs := runs_below(path)):
            raise InputError(f"There is no run in {path}. Give the folder that a run wrote to.")
        folder = runs[0]
    last = None
    while not (last and last.is_over):
        if last:
            time.sleep(_FOLDER_POLL_SECONDS)
        attendance = UNKNOWN
        # Only the operator may read the invites.
        with contextlib.suppress(PermissionError):
            attendance = folder.roster.attendance(connected=None)
        status = overview(folder.store.load(), time.time(), attendance)
        if not status.is_over and folder.is_in_use() is False:
            waiting_for = "a coordinator: none is running, and the same command resumes the run"
            status = status.model_copy(
                update={"waiting_for": waiting_for, "progress": None, "deadline": None}
            )
        if status != last:
            yield (last := status)
