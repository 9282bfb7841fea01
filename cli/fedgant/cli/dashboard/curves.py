"""The dashboard's charts: the report's own, and each client's loss and metric."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from fedgant.common.documents.status import (
    MOST_NAMES_IN_BRIEF,
    RoundStatus,
    RunStatus,
    Spread,
    curve_points,
)
from fedgant.common.metrics import METRICS, TRAIN_LOSS, chosen_metric
from fedgant.common.names import natural_order
from fedgant.server.presentation import MOST_LINES
from fedgant.server.presentation.page.charts import (
    Line,
    LineChart,
    Series,
    chart_of,
    chosen_charts,
    even_ticks,
    line_chart,
    metric_ticks,
)

_MOST_POINTS_IN_A_BAND = 200
_MOST_TICKS = 7
_LOWEST_POWER, _HIGHEST_POWER = -12, 30

Values = list[tuple[int, float]]
Axis = tuple[Mapping[str, float], Callable[[float], float]]
"""Its ticks and its scale."""
Figures = list[tuple[int, Mapping[str, float], Spread | None]]
"""For each round: its number, the figure at each client, and their spread."""


@dataclass(frozen=True)
class Charts:
    pooled: list[LineChart]
    loss_by_site: LineChart | None
    metric_by_site: LineChart | None

    @classmethod
    def of(cls, status: RunStatus, chosen: str, with_chosen: RunStatus | None) -> "Charts":
        """`with_chosen` has the figures of the client that stands out, in a crowd too."""
        rounds, own = _closed(status), with_chosen or status
        metric = chosen_metric(status.metric)
        losses = _BySite.of(_losses(status), chosen, _losses(own)).chart(
            "Training loss at each client",
            curve_points(TRAIN_LOSS, rounds),
            format_loss,
            _loss_axis,
        )
        tests = _BySite.of(_tests(status), chosen, _tests(own)).chart(
            f"{metric.on_held_out.heading} at each client",
            curve_points(metric.on_held_out, rounds),
            metric.format,
            lambda values: (metric_ticks(metric, min(values)), float),
        )
        pooled = [
            chart
            for chart in chosen_charts(metric, rounds, [], kept=None)
            # The chart of the clients has this line too.
            if not (tests and chart.name == metric.on_held_out.heading)
        ]
        pooled += [chart for each in METRICS if (chart := line_chart(each, rounds))]
        return cls(pooled, losses, tests)

    @property
    def has_chosen(self) -> bool:
        charts = filter(None, (self.loss_by_site, self.metric_by_site))
        return any(line.style == "picked" for chart in charts for line in chart.lines)


def format_loss(loss: float) -> str:
    """With three places as in the report, and more where a small loss would read 0.000."""
    if not 1e-7 <= loss < 1e6:
        return f"{loss:.3g}"
    return f"{loss:.{max(3, 2 - math.floor(math.log10(loss)))}f}"


def _closed(status: RunStatus) -> list[RoundStatus]:
    """An open round's figures are those of whoever has reported so far."""
    return [round_ for round_ in status.rounds if round_.state != "training"]


def _losses(status: RunStatus) -> Figures:
    closed = status.round_sites[: len(_closed(status))]
    return [(sites.round, sites.train_loss, sites.spread) for sites in closed]


def _tests(status: RunStatus) -> Figures:
    closed = zip(_closed(status), status.round_sites, strict=False)
    return [(r.round, r.held_out_by_site, sites.held_out_spread) for r, sites in closed]


@dataclass(frozen=True)
class _BySite:
    """One figure at each client. A crowd has its spread in place of a line for each."""

    sites: dict[str, Values]
    chosen: str
    spreads: list[tuple[int, Spread]]

    @classmethod
    def of(cls, figures: Figures, chosen: str, with_chosen: Figures) -> "_BySite":
        names = {name for _, by_site, _ in figures for name in by_site}
        is_abridged = any(spread and len(by_site) < 2 for _, by_site, spread in figures)
        is_crowd = is_abridged or len(names) > MOST_NAMES_IN_BRIEF
        sites = {
            name: [
                (number, by_site[name])
                for number, by_site, _ in (with_chosen if name == chosen else figures)
                if math.isfinite(by_site.get(name, math.nan))
            ]
            for name in sorted({chosen} if is_crowd else {chosen, *names}, key=natural_order)
        }
        spreads = [
            (number, spread)
            for number, _, spread in (figures if is_crowd else ())
            if spread and math.isfinite(spread.lowest + spread.median + spread.highest)
        ]
        return cls({name: values for name, values in sites.items() if values}, chosen, spreads)

    def chart(
        self,
        title: str,
        together: Values,
        shown: Callable[[float], str],
        axis: Callable[[Sequence[float]], Axis],
    ) -> LineChart | None:
        if not (self.sites or self.spreads):
            return None
        medians = [(number, spread.median) for number, spread in self.spreads]
        last = max(values[-1][0] for values in (*self.sites.values(), medians) if values)

        def series(label: str, style: str, values: Values, is_name: bool = False) -> Series:
            number, value = values[-1]
            figure = shown(value) + (f", round {number}" if number < last else "")
            return Series(label, style, values, figure, is_name)

        lines = [series(name, style, self.sites[name], True) for name, style in self._styles()]
        edges = []
        if self.spreads:
            latest = self.spreads[-1][1]
            edges = [
                series(f"Highest, now {latest.highest_site}", "edge", self._edge(max), True),
                series(f"Lowest, now {latest.lowest_site}", "edge", self._edge(min), True),
            ]
            lines += [series("Median", "median", medians), *edges]
        if together:
            lines.append(series("All together", "pooled", together))
        ticks, scale = axis([value for line in lines for _, value in line.values])
        chart = chart_of(title, lines, ticks, scale=scale)
        if not edges:
            return chart
        upper, lower = (line.points for line in chart.lines if line.style == "edge")
        return replace(chart, lines=[*chart.lines, Line("", "band", upper + lower[::-1], [])])

    def _styles(self) -> list[tuple[str, str]]:
        """Of more clients than there are colours, those with the extreme figures get one."""
        others = [name for name in self.sites if name != self.chosen]
        coloured = list(self.sites)
        if len(self.sites) > MOST_LINES:
            ranked = sorted(others, key=lambda name: self.sites[name][-1][1])
            coloured = [*ranked[:-3:-1], *ranked[1::-1]]
        styles = {name: f"series-{place}" for place, name in enumerate(coloured)}
        styles |= {name: "faint" for name in others if name not in styles}
        styles.pop(self.chosen, None)
        return [*([(self.chosen, "picked")] if self.chosen in self.sites else []), *styles.items()]

    def _edge(self, extreme: Callable[[Sequence[float]], float]) -> Values:
        """In a long run, a point has the extreme of several rounds, so that no spike is lost."""
        *earlier, (number, latest) = self.spreads
        span = len(earlier) // _MOST_POINTS_IN_A_BAND + 1
        parts = (earlier[start : start + span] for start in range(0, len(earlier), span))
        return [
            (part[0][0], extreme([end for _, s in part for end in (s.lowest, s.highest)]))
            for part in (*parts, [(number, latest)])
        ]


def _loss_axis(values: Sequence[float]) -> Axis:
    """A training step of the user's own may have a negative loss, which has no logarithm."""
    if min(values) < 0:
        return even_ticks(max(min(values), -1e30), min(max(values), 1e30)), float
    return _powers_of_ten(values), math.log10


def _powers_of_ten(values: Sequence[float]) -> dict[str, float]:
    """The ticks of a logarithmic scale. A loss of 0 lies on the lowest."""
    powers = [
        min(max(math.log10(value), _LOWEST_POWER), _HIGHEST_POWER)
        for value in (min((v for v in values if v > 0), default=1), max(values) or 1)
    ]
    low = math.floor(powers[0])
    high = max(math.ceil(powers[1]), low + 1)
    if high - low <= 2:
        fine = [float(f"{digit}e{p}") for p in range(low, high + 1) for digit in (1, 2, 5)]
        first = max(tick for tick in fine if math.log10(tick) <= powers[0])
        last = min(tick for tick in fine if math.log10(tick) >= powers[1] and tick > first)
        ticks = [tick for tick in fine if first <= tick <= last]
    else:
        step = math.ceil((high - low) / _MOST_TICKS)
        ticks = [float(f"1e{power}") for power in range(low, high + step, step)]
    return {f"{t:.5f}".rstrip("0").rstrip(".") if 1e-5 <= t < 1e6 else f"{t:g}": t for t in ticks}
