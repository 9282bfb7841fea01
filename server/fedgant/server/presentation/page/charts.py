"""The page's charts, as coordinates for its SVG: the curves, and who took part in each round."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedgant.common.documents.status import RoundStatus, curve_points
from fedgant.common.metrics import Metric

_MOST_POINTS = 500
_MOST_MARKED = 20


@dataclass(frozen=True)
class Line:
    label: str
    is_on_test_data: bool
    points: list[tuple[float, float]]
    last: str

    @property
    def marked(self) -> list[tuple[float, float]]:
        return self.points if len(self.points) <= _MOST_MARKED else self.points[-1:]


@dataclass(frozen=True)
class LineChart:
    name: str
    lines: list[Line]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]


def line_chart(metric: Metric, rounds: Sequence[RoundStatus]) -> LineChart | None:
    curves = {curve: points for curve in metric.curves if (points := curve_points(curve, rounds))}
    if not curves:
        return None
    numbers, values = zip(*(point for points in curves.values() for point in points), strict=True)
    first, last = min(numbers), max(numbers)
    highest = 1 if metric.is_fraction else max(*values, 1e-6)
    y_step = _round_step(highest / 5)
    y_steps = math.ceil(highest / y_step)
    x_step = max(1, int(_round_step(max(last - first, 1) / 7)))

    def across(number: int) -> float:
        return round(100 * (number - first) / (last - first), 2) if last > first else 50

    def down(value: float) -> float:
        return round(100 - 100 * min(max(value / (y_step * y_steps), 0), 1), 2)

    lines = [
        Line(
            curve.legend,
            curve == metric.on_test_data,
            [(across(number), down(value)) for number, value in _thinned(points)],
            metric.format(points[-1][1]),
        )
        for curve, points in curves.items()
    ]
    x_ticks = range(-(-first // x_step) * x_step, last + 1, x_step)
    y_ticks = (y_step * step for step in range(y_steps + 1))
    return LineChart(
        metric.title,
        lines,
        {f"{tick:,}": across(tick) for tick in x_ticks},
        {format(tick, ".0%" if metric.is_fraction else "g"): down(tick) for tick in y_ticks},
    )


def _round_step(least: float) -> float:
    """The smallest round step, such as 1, 2, 5, 10 or 20, that is at least `least`."""
    exponent = math.floor(math.log10(least))
    steps = (float(f"{digits}e{exponent}") for digits in (1, 2, 5, 10, 20))
    return next(step for step in steps if step >= least)


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Thins a curve to at most `_MOST_POINTS` points, always keeping the last."""
    return points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]


_MOST_COLUMNS = 100
_MOST_LABELS = 10

MARKS = {
    "idle": "M{}.1 4.5h.8v1h-.8z",
    "reported": "M{}.1 0h.8v10h-.8z",
    "missed": "M{}.1 6h.8v4h-.8z",
    "rejected": "M{}.1 0h.8l-.4 10z",
}
"""The SVG mark of each outcome, the worst last. Each is 1 by 10, and differs without colour."""


@dataclass(frozen=True)
class Strip:
    """One client's row in the attendance chart."""

    name: str
    paths: dict[str, str]
    picked: int
    reported: int


@dataclass(frozen=True)
class AttendanceChart:
    strips: list[Strip]
    columns: int
    rounds_per_column: int
    labels: dict[int, int]
    """The first round of some of the columns."""


def attendance(rounds: Sequence[RoundStatus], names: Sequence[str]) -> AttendanceChart:
    """Lays out the chart of who took part in each round.

    In a long run, a mark covers several rounds and shows the worst outcome among them.
    """
    span = max(1, -(-len(rounds) // _MOST_COLUMNS))
    outcomes = [_outcomes(round_, set(names)) for round_ in rounds]
    starts = range(0, len(rounds), span)

    def strip(name: str) -> Strip:
        own = [in_round.get(name, "idle") for in_round in outcomes]
        paths = defaultdict[str, str](str)
        for column, start in enumerate(starts):
            gravest = max(own[start : start + span], key=list(MARKS).index)
            paths[gravest] += MARKS[gravest].format(column)
        counts = Counter(own)
        return Strip(name, dict(paths), len(own) - counts["idle"], counts["reported"])

    labelled = range(0, len(starts), max(1, -(-len(starts) // _MOST_LABELS)))
    labels = {column: rounds[starts[column]].round for column in labelled}
    return AttendanceChart([strip(name) for name in names], len(starts), span, labels)


def _outcomes(round_: RoundStatus, names: set[str]) -> dict[str, str]:
    return (
        dict.fromkeys(names.intersection(round_.picked), "missed")
        | {rejection.name: "rejected" for rejection in round_.rejected}
        | dict.fromkeys(names.intersection(round_.reported), "reported")
    )
