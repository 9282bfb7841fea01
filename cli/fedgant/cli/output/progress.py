"""Following a run: a line for each thing that happens, and a live bar in a terminal."""

import time
from collections.abc import Iterator, Sequence
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from fedgant.cli.output import views
from fedgant.cli.output.terminal import console, say
from fedgant.common.documents.status import RETRAINED, Alert, RunStatus
from fedgant.common.text import counted, printable

_PLAIN_PROGRESS_SECONDS = 10.0
"""Without a terminal, progress is printed when nothing else has been for this long."""
_IN_THE_LOG = ("invite", "left-out")
"""The kinds of alert that the coordinator's log has lines for."""


class ProgressDisplay:
    """Shows a run's progress in the terminal, from one status after another."""

    def __init__(self, live: bool = True, lines: bool = True) -> None:
        """Sets up the display. `lines` is false beside a log, which prints the same news."""
        self._lines = lines
        self._told: set[str] = set()
        self._rounds_told = 0
        self._alerted: set[tuple[str, str]] = set()
        self._last_line_at = time.monotonic()
        live = live and console.is_interactive
        self._live = Live(console=console, transient=True) if live else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, status: RunStatus) -> None:
        for line in self._news(status):
            self._tell(line)
        self._warn(status.alerts)
        if self._live:
            self._live.update(_live_view(status))
        elif status.progress and time.monotonic() - self._last_line_at > _PLAIN_PROGRESS_SECONDS:
            self._tell(f"{views.progress_line(status.progress)}; waiting for {status.waiting_for}")

    def show_lost(self) -> None:
        """Takes down the bar, which would go on showing a time left."""
        if self._live:
            self._live.update(Text("Waiting for the coordinator", style="dim"))

    def _warn(self, alerts: Sequence[Alert]) -> None:
        """Prints an alert as it arises. A client's loss may hover at the limit, so is told once."""
        alerted = {(kind, name) for kind, name in self._alerted if kind.endswith("-loss")}
        for alert in alerts:
            alerted |= (about := {(alert.kind, name) for name in alert.clients or ("",)})
            if about - self._alerted and (self._lines or alert.kind not in _IN_THE_LOG):
                views.print_alerts([alert])
        self._alerted = alerted

    def _tell(self, line: str) -> None:
        if self._lines and line not in self._told:
            self._told.add(line)
            self._last_line_at = time.monotonic()
            say(line)

    def _news(self, status: RunStatus) -> Iterator[str]:
        for client in status.clients:
            yield f"{client.name} joined with {counted(client.samples, 'image')}"
            if client.audition == "done" and client.classes:
                yield f"{client.name} auditioned on {counted(client.classes, 'class', 'classes')}"
            elif client.audition in ("rejected", "missed") and not client.solo:
                yield f"{client.name} will not be scored: its audition was {client.audition}"
            if client.solo == "done":
                yield f"{client.name} has trained its solo models"
            elif client.solo in ("rejected", "missed"):
                yield f"{client.name} will not be scored: its solo models were {client.solo}"
        yield from views.ignored_lines(status)
        yield from (f"{made.at}  {made.describe()}" for made in status.amendments)
        told = self._rounds_told
        for round_, sites in zip(status.rounds[told:], status.round_sites[told:], strict=True):
            yield from views.rejection_lines(round_)
            if round_.state == "done":
                self._rounds_told = round_.round
                line = round_.summary(status.total_rounds, status.metric, sites)
                if status.phase == "training" and status.progress and not self._live:
                    line += f"  {views.time_left(status.progress)}"
                yield line
                if round_.held_out is not None or round_.held_out_by_site:
                    spread = sites.held_out_spread
                    yield round_.held_out_summary(status.total_rounds, status.metric, spread)
        if status.phase != "scoring" or not status.progress:
            return
        if status.progress.label == RETRAINED:
            yield "The rounds are over. Retraining groups of clients, to measure the shares"
        elif status.method == "retraining":
            yield "Training GANT, to generate the test set that audits the clients' reports"
        else:
            yield "Training GANT, to generate the test set that the clients are scored on"


def _live_view(status: RunStatus) -> RenderableType:
    waiting_for = printable(status.waiting_for)
    waiting = Text(f"Waiting for {waiting_for}" if waiting_for else "", style="dim")
    if not status.progress:
        return waiting
    progress = status.progress
    bar = Table.grid(padding=(0, 2))
    bar.add_row(
        Text(printable(views.progress_count(progress))),
        ProgressBar(progress.total, progress.done, width=30),
        Text(views.time_left(progress)),
    )
    return Group(bar, waiting)
