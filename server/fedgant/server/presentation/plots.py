"""Several runs in one matplotlib figure. There is no pyplot here, so any thread may draw."""

import io
from collections.abc import Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedgant.common.documents.status import RoundStatus
from fedgant.common.text import printable
from fedgant.server.presentation.curves import COLOURS, MEASURES, Measure

_MARKERS = "os^Dv"
_MOST_MARKED = 30
_LONGEST_LABEL = 40
_CJK_FONTS = ("Noto Sans CJK JP", "Hiragino Sans", "PingFang SC", "Droid Sans Fallback")


def plot_runs(runs: Mapping[str, Sequence[RoundStatus]]) -> Figure:
    """Accuracy and loss side by side, with a line for each run under its label.

    A run with no test set is dashed, and shows what its clients measured on their own images.
    """
    figure = Figure(figsize=(10, 4.2 + 0.08 * len(runs)), layout="constrained")
    lines = {}
    for axes, measure in zip(figure.subplots(1, 2), MEASURES, strict=True):
        for place, (label, rounds) in enumerate(runs.items()):
            tested = measure.on_test_data.points(rounds)
            points = tested or measure.on_own_data.points(rounds)
            lines[label] = _draw(axes, points, place, is_dashed=not tested)
        _style_axes(axes, measure)
    # Labels are set afterwards, since a legend leaves out those that start with an underscore.
    legend = figure.legend(
        list(lines.values()), [""] * len(lines), loc="outside lower center", ncols=3, frameon=False
    )
    installed = fontManager.get_font_names()
    fonts = ["DejaVu Sans", *(font for font in _CJK_FONTS if font in installed)]
    for text, (label, line) in zip(legend.get_texts(), lines.items(), strict=True):
        short = label if len(label) <= _LONGEST_LABEL else f"…{label[1 - _LONGEST_LABEL :]}"
        aside = "\n(on its clients' own images)" if line.is_dashed() else ""
        text.set(text=printable(short) + aside, parse_math=False, usetex=False, fontfamily=fonts)
    return figure


def encode_figure(figure: Figure, file_format: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=file_format, dpi=130)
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


def _style_axes(axes: Axes, measure: Measure) -> None:
    axes.set_title(measure.name, loc="left", fontweight="bold", y=1.01)
    axes.set_xlabel("Round")
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    if measure.is_fraction:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#dde3e9")
    axes.spines[["top", "right"]].set_visible(False)
