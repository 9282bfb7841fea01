"""The table of rounds, the latest first."""

from dataclasses import dataclass

from rich.filesize import decimal

from fedgant.cli.dashboard.curves import format_loss
from fedgant.cli.dashboard.view import View
from fedgant.common.documents.status import RoundSites, RoundStatus, RunStatus
from fedgant.common.metrics import LOSS, TRAIN_LOSS, chosen_metric
from fedgant.common.text import format_duration

PAGE_SIZE = 10


@dataclass(frozen=True)
class RoundTable:
    headings: list[str]
    rows: list[tuple[RoundStatus, RoundSites, dict[str, str]]]
    later: int | None
    earlier: int | None
    """The `until` of the pages beside this one, where there are any."""

    @classmethod
    def of(cls, status: RunStatus, view: View) -> "RoundTable":
        started = len(status.rounds)
        # A round that is shown in full does not slip off the page as others are added.
        last = min(view.until or (view.round + PAGE_SIZE - 1 if view.round else started), started)
        first = max(last - PAGE_SIZE, 0)
        shown = zip(status.rounds[first:last], status.round_sites[first:last], strict=True)
        rows = [(round_, sites, _cells(round_, status.metric)) for round_, sites in shown][::-1]
        headings = [h for h in (rows[0][2] if rows else ()) if any(row[2][h] for row in rows)]
        later = last + PAGE_SIZE if last + PAGE_SIZE < started else 0
        return cls(headings, rows, later if last < started else None, first or None)


def _cells(round_: RoundStatus, metric_name: str) -> dict[str, str]:
    metric, is_open = chosen_metric(metric_name), round_.state == "training"
    losses = {
        LOSS.on_test_data.heading: round_.loss,
        TRAIN_LOSS.heading: None if is_open else round_.train_loss,
    }
    return {
        **{curve.heading: metric.format(round_.value(curve)) for curve in metric.curves},
        **{heading: "" if loss is None else format_loss(loss) for heading, loss in losses.items()},
        "Time": "" if round_.duration is None else format_duration(round_.duration),
        "Moved": "" if is_open else decimal(round_.bytes_up + round_.bytes_down),
    }
