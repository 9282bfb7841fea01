"""`fedgant status`."""

from collections.abc import Iterator
from contextlib import closing

from fedgant.cli.output import views
from fedgant.cli.output.progress import Narrator
from fedgant.cli.status.sources import statuses
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.status import RunStatus
from fedgant.common.wording import counted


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
        views.print_round(status.rounds[0])
        views.print_ignored(status)
    elif not watch:
        views.print_status(status)
    elif status.phase == "done":
        views.print_outcome(status)
    if watch and status.error:
        raise FedgantError(f"The run has failed. {status.error}")


def _watch(updates: Iterator[RunStatus], round_number: int | None, as_json: bool) -> RunStatus:
    """Shows each update, and gives the last."""
    with Narrator(live=not as_json) as narrator:
        for status in updates:
            if round_number and round_number > status.total_rounds:
                break
            shown = status.only_round(round_number) if round_number else status
            if as_json:
                print(shown.model_dump_json(), flush=True)
            else:
                narrator.show(status)
            if round_number and shown.rounds and shown.rounds[0].state == "done":
                break
    return status
