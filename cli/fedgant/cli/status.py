"""`fedgant status`, from a coordinator or a run folder.

Each source imports its own code, since imports are most of the time that the command takes.
"""

import contextlib
import difflib
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from fedgant.cli.output import views
from fedgant.cli.output.outcome import print_model_warnings, print_outcome, report_if_readable
from fedgant.cli.output.progress import ProgressDisplay
from fedgant.cli.output.terminal import say
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.text import counted
from fedgant.common.wire.invite import is_invite
from fedgant.common.wire.network import DEFAULT_PORT

if TYPE_CHECKING:
    from fedgant.server.storage.folders import RunFolder


def show_status(target: str, round_number: int | None, watch: bool, as_json: bool) -> None:
    with closing(statuses(target)) as updates:
        status = _watch(updates, round_number, as_json) if watch else next(updates)
    if round_number:
        if round_number > len(status.rounds):
            raise InputError(
                f"Round {round_number} has not started. The run has started {len(status.rounds)} "
                f"of its {counted(status.total_rounds, 'round')}."
            )
        status = status.only_round(round_number)
    if as_json:
        if not watch:
            print(status.model_dump_json(indent=2))
    elif round_number:
        views.print_round(status)
        views.print_ignored(status)
    elif not watch:
        views.print_status(status, _report_of(target, status))
        if Path(target).is_dir() and _run_in(Path(target)).is_purged:
            say("`fedgant purge` was run on this folder. Run it again to see that nothing is left.")
    elif status.phase == "done":
        print_model_warnings(status.warnings)
        print_outcome(status, _report_of(target, status))
    if watch and status.error:
        raise FedgantError(f"The run has failed. {status.error}")


def _report_of(target: str, status: RunStatus) -> Report | None:
    """The report of a finished run, if the target is a folder."""
    if not (status.phase == "done" and Path(target).is_dir()):
        return None
    report = report_if_readable(_run_in(Path(target)).report)
    return report if report and report.run_id == status.run_id else None


def _watch(updates: Iterator[RunStatus], round_number: int | None, as_json: bool) -> RunStatus:
    """Shows each update, and gives the last."""
    with ProgressDisplay(live=not as_json) as display:
        for status in updates:
            if round_number and round_number > status.total_rounds:
                break
            shown = status.only_round(round_number) if round_number else status
            if as_json:
                print(shown.model_dump_json(), flush=True)
            else:
                display.show(status)
            if round_number and shown.rounds and shown.rounds[0].state == "done":
                break
    return status


_FOLDER_POLL_SECONDS = 0.5


def statuses(target: str) -> Generator[RunStatus, None, None]:
    """The status now, and then each change until the run is over."""
    path = Path(target)
    if path.is_dir():
        return _from_folder(path)
    if not is_invite(target) and "://" not in target and ("/" in target or ":" not in target):
        _check_is_no_folder_name(target)
    from fedgant.common.wire.status import ask

    return ask(target)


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
        raise InputError(f"There is no run in {path}. Give the folder that a run wrote to.")
    return runs[0]


def _from_folder(path: Path) -> Generator[RunStatus, None, None]:
    from fedgant.server.logic.attendance import UNKNOWN
    from fedgant.server.logic.status import History, run_status

    folder = _run_in(path)
    last, states, history = None, folder.store.follow(), History()
    while not (last and last.is_over):
        if last:
            time.sleep(_FOLDER_POLL_SECONDS)
        attendance = UNKNOWN
        # Only the operator may read the invites.
        with contextlib.suppress(PermissionError):
            attendance = folder.invite_list.attendance(connected=None)
        status = run_status(next(states), time.time(), attendance, history=history)
        if not status.is_over and folder.is_in_use() is False:
            waiting_for = "a coordinator: none is running, and the same command resumes the run"
            status = status.model_copy(
                update={"waiting_for": waiting_for, "progress": None, "deadline": None}
            )
        if status != last:
            yield (last := status)
