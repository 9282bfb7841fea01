"""`fedgant status`, from a coordinator or a run folder."""

import sys
from contextlib import closing

from fedgant.cli.following import Source, open_source
from fedgant.cli.output import views
from fedgant.cli.output.outcome import print_model_warnings, print_outcome, report_if_readable
from fedgant.cli.output.progress import ProgressDisplay
from fedgant.cli.output.terminal import say
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.text import counted, printable

_NOT_RUNNING = "No coordinator is running in this folder."
_WAITING = "Waiting for it to come back. Press Ctrl-C to stop watching."


def show_status(target: str, round_number: int | None, watch: bool, as_json: bool) -> None:
    source = open_source(target)
    status = _watch(source, round_number, as_json) if watch else source.now(bool(round_number))
    if round_number:
        if round_number > len(status.rounds):
            raise InputError(
                f"Round {round_number} has not started. The run has started {len(status.rounds)} "
                f"of its {counted(status.total_rounds, 'round')}."
            )
        # A watched run's coordinator may be gone by now.
        status = status.only_round(round_number) if watch else source.round(round_number)
    if as_json:
        if not watch:
            print(status.model_dump_json(indent=2))
    elif round_number:
        views.print_round(status)
        views.print_ignored(status)
    elif not watch:
        views.print_status(status, _report_of(source, status))
        if (folder := source.folder) and folder.is_purged:
            say("`fedgant purge` was run on this folder. Run it again to see that nothing is left.")
    elif status.phase == "done":
        print_model_warnings(status.warnings)
        print_outcome(status, _report_of(source, status))
    if watch and status.error:
        raise FedgantError(f"The run has failed. {status.error}")


def _report_of(source: Source, status: RunStatus) -> Report | None:
    """The report of a finished run, if the source is a folder."""
    if not (status.phase == "done" and (folder := source.folder)):
        return None
    report = report_if_readable(folder.report)
    return report if report and report.run_id == status.run_id else None


def _watch(source: Source, round_number: int | None, as_json: bool) -> RunStatus:
    """Shows each update, and gives the last."""
    updates, run_id, lost = source.follow(brief=not (as_json or round_number)), "", ""
    with closing(updates), ProgressDisplay(live=not as_json) as display:
        for update in updates:
            status = update.status
            assert status
            if status.run_id != (run_id := run_id or status.run_id):
                raise FedgantError(
                    f"Run {status.run_id} has taken the place of run {run_id}. Give the same "
                    "command again to follow it."
                )
            was_lost, lost = lost, update.lost or _NOT_RUNNING * status.unattended
            if lost != was_lost:
                _tell(f"{lost} {_WAITING}" if lost else "The coordinator is back.", as_json)
            if update.lost:
                display.show_lost()
                continue
            if round_number and round_number > status.total_rounds:
                break
            shown = status.only_round(round_number) if round_number else status
            if as_json:
                print(shown.model_dump_json(), flush=True)
            else:
                display.show(status)
            if round_number and shown.rounds and shown.rounds[0].state == "done":
                break
    assert status
    return status


def _tell(news: str, as_json: bool) -> None:
    if as_json:
        print(printable(news), file=sys.stderr, flush=True)
    else:
        say(news, "yellow")
