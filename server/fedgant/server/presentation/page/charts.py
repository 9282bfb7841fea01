"""The page's charts of the rounds, as coordinates for its SVG: the curves, and who took part."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fedgant.common.documents.status import RoundStatus, added_curves, curve_points
from fedgant.common.metrics import ChosenMetric, Curve, Metric
from fedgant.server.presentation import MOST_LINES

_MOST_POINTS = 500
_MOST_POINTS_IN_A_CROWD = 50
_MOST_MARKED = 20


@dataclass(frozen=True)
class Line:
    """A line in a chart. Its points are in percent of the chart, from the top left."""

    label: str
    """Empty for a line that the legend leaves out."""
    style: str
    points: list[tuple[float, float]]
    marked: list[tuple[float, float]]
    figure: str = ""
    """For the legend."""
    is_name: bool = False
    """Whether the label is a user's text."""


@dataclass(frozen=True)
class Series:
    """What a `Line` is drawn from: a value for each of some rounds."""

    label: str
    style: str
    values: list[tuple[int, float]]
    figure: str = ""
    is_name: bool = False


@dataclass(frozen=True)
class LineChart:
    name: str
    lines: list[Line]
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    x_label: str = "Round"
    y_label: str = ""
    kept: float | None = None
    """Where the kept round lies."""


def line_chart(
    metric: Metric, rounds: Sequence[RoundStatus], kept: int | None = None
) -> LineChart | None:
    styles = {curve: "test" if curve == metric.on_test_data else "own" for curve in metric.curves}
    if not (values := _values(styles, rounds)):
        return None
    labels = even_ticks(0, 1, ".0%") if metric.is_fraction else even_ticks(0, max(values))
    return _by_round(metric.title, metric, styles, rounds, labels, kept)


def even_ticks(lowest: float, highest: float, spec: str = "g") -> dict[str, float]:
    highest = max(highest, 1e-6)
    step = _round_step((highest - lowest) / 5)
    numbers = range(math.floor(lowest / step), math.ceil(highest / step) + 1)
    return {format(step * number, spec): step * number for number in numbers}


def chosen_charts(
    metric: ChosenMetric, rounds: Sequence[RoundStatus], sites: Sequence[str], kept: int | None
) -> list[LineChart]:
    """The run's metric on all images together, and at each site, on the same scale."""
    whole = {
        c: "pooled" if c == metric.on_held_out else "test" for c in added_curves(metric, rounds)
    }
    sites = [site for site in sites if any(site in r.held_out_by_site for r in rounds)]
    by_site = {
        metric.at_site(site): f"series-{place}" if len(sites) <= MOST_LINES else "faint"
        for place, site in enumerate(sites)
    }
    labels = metric_ticks(metric, min(_values(whole | by_site, rounds), default=0))
    name = next(iter(whole)).heading if len(whole) == 1 else metric.title
    return [
        _by_round(title, metric, styles, rounds, labels, kept)
        for title, styles in ((name, whole), (f"{metric.title} at each client", by_site))
        if _values(styles, rounds)
    ]


def metric_ticks(metric: ChosenMetric, lowest: float) -> dict[str, float]:
    tenths = min(max(math.floor(10 * lowest), 0), 5)
    ticks = range(tenths, 11) if tenths >= 4 else range(tenths - tenths % 2, 11, 2)
    return {format(t / 10, ".0%" if metric.is_percent else ".1f"): t / 10 for t in ticks}


def _values(curves: Mapping[Curve, str], rounds: Sequence[RoundStatus]) -> list[float]:
    return [value for curve in curves for _, value in curve_points(curve, rounds)]


def _by_round(
    title: str,
    metric: Metric | ChosenMetric,
    styles: Mapping[Curve, str],
    rounds: Sequence[RoundStatus],
    y_ticks: Mapping[str, float],
    kept: int | None,
) -> LineChart:
    series = [
        Series(
            curve.legend,
            style,
            values,
            metric.format(dict(values).get(kept) if kept else values[-1][1]),
            is_name=curve.site is not None,
        )
        for curve, style in styles.items()
        if (values := curve_points(curve, rounds))
    ]
    return chart_of(title, series, y_ticks, kept)


def chart_of(
    title: str,
    series: Sequence[Series],
    y_ticks: Mapping[str, float],
    kept: int | None = None,
    scale: Callable[[float], float] = float,
) -> LineChart:
    """Lays out curves by round. A value beyond the ticks is drawn at the chart's edge."""
    numbers = [number for one in series for number, _ in one.values]
    first, last = min(numbers), max(numbers)
    least, most = min(y_ticks.values()), max(y_ticks.values())
    bottom, top = scale(least), scale(most)
    x_step = max(1, int(_round_step(max(last - first, 1) / 7)))

    def across(number: int) -> float:
        return round(100 * (number - first) / (last - first), 2) if last > first else 50

    def down(value: float) -> float:
        height = (scale(min(max(value, least), most)) - bottom) / (top - bottom)
        return round(100 - 100 * height, 2)

    def line(one: Series) -> Line:
        is_faint = one.style == "faint"
        few = _thinned(one.values, _MOST_POINTS_IN_A_CROWD if is_faint else _MOST_POINTS)
        points = [(across(number), down(value)) for number, value in few]
        if is_faint:
            return Line("", "faint", points, points if len(points) == 1 else [])
        marked = points if len(points) <= _MOST_MARKED else points[-1:]
        return Line(one.label, one.style, points, marked, one.figure, one.is_name)

    x_ticks = range(-(-first // x_step) * x_step, last + 1, x_step)
    return LineChart(
        title,
        [line(one) for one in series],
        {f"{tick:,}": across(tick) for tick in x_ticks},
        {label: down(tick) for label, tick in y_ticks.items()},
        kept=across(kept) if kept and first <= kept <= last else None,
    )


def _round_step(least: float) -> float:
    """The smallest round step, such as 1, 2, 5, 10 or 20, that is at least `least`."""
    exponent = math.floor(math.log10(least))
    steps = (float(f"{digits}e{exponent}") for digits in (1, 2, 5, 10, 20))
    return next(step for step in steps if step >= least)


def _thinned(points: list[tuple[int, float]], most: int) -> list[tuple[int, float]]:
    """Thins a curve to at most `most` points, always keeping the last."""
    return points[:: -math.ceil(len(points) / most)][::-1]


_MOST_COLUMNS = 100
_MOST_LABELS = 10

MARKS = {
    "idle": "M{}.1 4.5h.8v1h-.8z",
    "reported": "M{}.1 0h.8v10h-.8z",
    "missed": "M{}.1 6h.8v4h-.8z",
    "rejected": "M{}.1 0h.8l-.4 10z",
    "unchanged": "M{}.1 0h.8v3h-.8zm0 7h.8v3h-.8z",
    "faked": "M{}.1 0h.8l-.8 10h.8z",
}
"""The SVG mark of each outcome, the worst last. Each is 1 by 10, and differs without colour."""
_MARK_OF_LOST_ROUND = {"zero": "unchanged", "copy": "faked", "noise": "faked"}


@dataclass(frozen=True)
class Strip:
    """One client's row in the attendance chart."""

    name: str
    paths: dict[str, str]
    picked: int
    reported: int
    rounds: dict[str, list[int]]
    """The numbers of those with each mark."""


@dataclass(frozen=True)
class AttendanceChart:
    strips: list[Strip]
    columns: int
    rounds_per_column: int
    labels: dict[int, int]
    """The first round of some of the columns."""


def attendance(
    rounds: Sequence[RoundStatus],
    names: Sequence[str],
    uncredited: Mapping[str, Mapping[str, Sequence[int]]] | None = None,
) -> AttendanceChart:
    """Lays out the chart of who took part in each round.

    `uncredited` has each client's `uncredited_rounds`. In a long run, a mark covers several rounds
    and shows the worst outcome among them.
    """
    span = max(1, -(-len(rounds) // _MOST_COLUMNS))
    outcomes = [_outcomes(round_, set(names)) for round_ in rounds]
    starts = range(0, len(rounds), span)

    def strip(name: str) -> Strip:
        lost = {
            number: _MARK_OF_LOST_ROUND.get(reason)
            for reason, numbers in (uncredited or {}).get(name, {}).items()
            for number in numbers
        }
        own, by_mark = [], defaultdict[str, list[int]](list)
        for round_, in_round in zip(rounds, outcomes, strict=True):
            own.append(mark := lost.get(round_.round) or in_round.get(name, "idle"))
            by_mark[mark].append(round_.round)
        paths = defaultdict[str, str](str)
        for column, start in enumerate(starts):
            gravest = max(own[start : start + span], key=list(MARKS).index)
            paths[gravest] += MARKS[gravest].format(column)
        picked = len(own) - own.count("idle")
        return Strip(name, dict(paths), picked, own.count("reported"), dict(by_mark))

    labelled = range(0, len(starts), max(1, -(-len(starts) // _MOST_LABELS)))
    labels = {column: rounds[starts[column]].round for column in labelled}
    return AttendanceChart([strip(name) for name in names], len(starts), span, labels)


def _outcomes(round_: RoundStatus, names: set[str]) -> dict[str, str]:
    return (
        dict.fromkeys(names.intersection(round_.picked), "missed")
        | {rejection.name: "rejected" for rejection in round_.rejected}
        | dict.fromkeys(names.intersection(round_.reported), "reported")
    )
