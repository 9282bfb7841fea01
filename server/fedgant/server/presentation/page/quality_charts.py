"""The page's charts of the final model: its ROC, precision-recall and calibration curves."""

from collections.abc import Iterable

from fedgant.common.documents.evaluation import Points
from fedgant.common.text import figure
from fedgant.server.presentation.page.charts import Line, LineChart
from fedgant.server.presentation.quality import Tested

_X_TICKS = {f"{percent}%": float(percent) for percent in range(0, 101, 25)}
_Y_TICKS = {label: 100 - place for label, place in _X_TICKS.items()}


def roc_chart(tested: Tested) -> LineChart | None:
    answers = []
    if (positive := tested.positive) and (other := tested.classes[0].recall) is not None:
        answers = [(1 - other, positive.recall or 0)]
    if not (lines := _lines(tested, tested.metrics.roc, "auroc", answers)):
        return None
    lines.append(_reference("Guessing", [(0, 0), (1, 1)], "0.500"))
    return LineChart("ROC curve", lines, _X_TICKS, _Y_TICKS, "False alarms", "Recall")


def precision_recall_chart(tested: Tested) -> LineChart | None:
    answers = []
    if (positive := tested.positive) and positive.precision is not None:
        answers = [(positive.recall or 0, positive.precision)]
    if not (lines := _lines(tested, tested.metrics.precision_recall, "auprc", answers)):
        return None
    if positive and positive.images:
        rate = positive.images / tested.metrics.images
        lines.append(_reference("Guessing", [(0, rate), (1, rate)], f"{rate:.3f}"))
    return LineChart("Precision-recall curve", lines, _X_TICKS, _Y_TICKS, "Recall", "Precision")


def calibration_chart(tested: Tested) -> LineChart | None:
    bins = (bin_ for bin_ in tested.metrics.calibration if bin_.images)
    if not (points := _placed((bin_.probability, bin_.observed) for bin_ in bins)):
        return None
    lines = [
        Line("The model", "series-0", points, points),
        _reference("Perfect calibration", [(0, 0), (1, 1)]),
    ]
    return LineChart("Calibration", lines, _X_TICKS, _Y_TICKS, "Its probability", "Came true")


def _lines(
    tested: Tested, curves: tuple[Points, ...], area: str, answers: list[tuple[float, float]]
) -> list[Line]:
    return [
        Line(
            figures.name,
            f"series-{place}",
            _placed(curves[figures.index]),
            _placed(answers),
            figure(getattr(figures, area), ".3f") or "",
            is_name=True,
        )
        for place, figures in enumerate(tested.with_curves)
        if curves and curves[figures.index]
    ]


def _reference(label: str, points: list[tuple[float, float]], area: str = "") -> Line:
    return Line(label, "reference", _placed(points), [], area)


def _placed(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    return [(round(100 * x, 1), round(100 - 100 * y, 1)) for x, y in points]
