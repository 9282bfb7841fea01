"""The curves as matplotlib figures: those of one run, or several runs side by side.

There is no pyplot here, so any thread may draw.
"""

import io
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedgant.common.documents.status import RoundStatus, curve_points
from fedgant.common.metrics import METRICS, Metric
from fedgant.common.text import printable
from fedgant.server.presentation import COLOURS

_DPI = 130
_MARKERS = "os^Dv"
_MOST_MARKED = 30
_LONGEST_LABEL = 40
_CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "PingFang SC", "Droid Sans Fallback")
_STYLE_LOCK = threading.Lock()


@contextmanager
def _default_style() -> Iterator[None]:
    """Sets aside the user's own style, which could ask for LaTeX or for white text.

    The style belongs to the whole process, so one thread draws at a time.
    """
    with _STYLE_LOCK, style.context("default"):
        yield


@_default_style()
def plot_metric(metric: Metric, rounds: Sequence[RoundStatus]) -> Figure | None:
    """One run's curves of a metric. The clients' own figures are dashed. None if it has none."""
    curves = {curve: points for curve in metric.curves if (points := curve_points(curve, rounds))}
    if not curves:
        return None
    figure = Figure(figsize=(960 / _DPI, 600 / _DPI))
    # Fixed margins, since working them out would draw the figure twice.
    axes = figure.add_axes((0.1, 0.25, 0.86, 0.65))
    for curve, points in curves.items():
        line = _draw(axes, points, metric.curves.index(curve), curve == metric.on_own_data)
        line.set_label(f"{curve.legend}: {metric.format(points[-1][1]):.20} in the last round")
    _style_axes(axes, metric)
    axes.set_ylim(0, 1.02 if metric.is_fraction else None)
    figure.legend(loc="lower left", bbox_to_anchor=(0.085, 0), frameon=False)
    return figure


@_default_style()
def plot_runs(runs: Mapping[str, Sequence[RoundStatus]]) -> Figure:
    """The metrics side by side, with a line for each run under its label.

    A run with no test set is dashed, and shows what its clients measured on their own images.
    """
    figure = Figure(figsize=(5 * len(METRICS), 4.2 + 0.08 * len(runs)), layout="constrained")
    lines: dict[str, Line2D] = {}
    for axes, metric in zip(figure.subplots(1, len(METRICS)), METRICS, strict=True):
        for place, (label, rounds) in enumerate(runs.items()):
            tested = curve_points(metric.on_test_data, rounds)
            points = tested or curve_points(metric.curves[-1], rounds)
            lines.setdefault(label, _draw(axes, points, place, is_dashed=not tested))
        _style_axes(axes, metric)
    # Labels are set afterwards, since a legend leaves out those that start with an underscore.
    legend = figure.legend(
        list(lines.values()), [""] * len(lines), loc="outside lower center", ncols=3, frameon=False
    )
    installed = fontManager.get_font_names()
    fonts = ["DejaVu Sans", *(font for font in _CJK_FONTS if font in installed)]
    for text, (label, line) in zip(legend.get_texts(), lines.items(), strict=True):
        short = label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"
        aside = "\n(on its clients' own images)" if line.is_dashed() else ""
        text.set(text=printable(short) + aside, parse_math=False, fontfamily=fonts)
    return figure


@_default_style()
def encode_figure(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=_DPI)
    return content.getvalue()


def _draw(axes: Axes, points: Sequence[tuple[int, float]], place: int, is_dashed: bool) -> Line2D:
    (line,) = axes.plot(
        [number for number, _ in points],
        [value for _, value in points],
        color=COLOURS[place % len(COLOURS)],
        linestyle="--" if is_dashed else "-",
        marker=_MARKERS[place % len(_MARKERS)],
        markersize=4,
        markevery=len(points) // _MOST_MARKED + 1,
    )
    return line


def _style_axes(axes: Axes, metric: Metric) -> None:
    axes.set_title(metric.title, loc="left", fontweight="bold", y=1.01)
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if metric.is_fraction:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#dde3e9")
    axes.spines[["top", "right"]].set_visible(False)
