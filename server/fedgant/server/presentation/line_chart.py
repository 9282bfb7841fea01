"""A measure's curves and ticks, in percent of the plot from its top left corner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedgant.common.status import RoundStatus
from fedgant.server.presentation.curves import Measure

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


def line_chart(measure: Measure, rounds: Sequence[RoundStatus]) -> LineChart | None:
    curves = {curve: points for curve in measure.curves if (points := curve.points(rounds))}
    if not curves:
        return None
    numbers, values = zip(*(point for points in curves.values() for point in points), strict=True)
    first, last = min(numbers), max(numbers)
    highest = 1 if measure.is_fraction else max(*values, 1e-6)
    y_step = _round_step(highest / 5)
    y_steps = math.ceil(highest / y_step)
    x_step = max(1, int(_round_step(max(last - first, 1) / 7)))

    def across(number: int) -> float:
        return round(100 * (number - first) / (last - first), 2) if last > first else 50

    def down(value: float) -> float:
        return round(100 - 100 * min(max(value / (y_step * y_steps), 0), 1), 2)

    lines = [
        Line(
            curve.label,
            curve == measure.on_test_data,
            [(across(number), down(value)) for number, value in _thinned(points)],
            measure.format(points[-1][1]),
        )
        for curve, points in curves.items()
    ]
    x_ticks = range(-(-first // x_step) * x_step, last + 1, x_step)
    y_ticks = (y_step * step for step in range(y_steps + 1))
    return LineChart(
        measure.name,
        lines,
        {f"{tick:,}": across(tick) for tick in x_ticks},
        {format(tick, ".0%" if measure.is_fraction else "g"): down(tick) for tick in y_ticks},
    )


def _round_step(least: float) -> float:
    """The next of 1, 2, 5, 10, 20 and so on."""
    exponent = math.floor(math.log10(least))
    steps = (float(f"{digits}e{exponent}") for digits in (1, 2, 5, 10, 20))
    return next(step for step in steps if step >= least)


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Keeps the last point."""
    return points[:: -math.ceil(len(points) / _MOST_POINTS)][::-1]
