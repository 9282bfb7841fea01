"""How good a model is, as report.json and `fedgant evaluate` state it.

Each list by class follows the run's classes. A figure that the labels cannot define is None.
"""

from pydantic import BaseModel, ConfigDict

Interval = tuple[float, float]
"""The ends of a 95% interval, which allows for the images of one group being alike."""
Points = tuple[tuple[float, float], ...]


class ReportPart(BaseModel):
    """The base of a report's parts. It ignores unknown fields, so that a newer report reads too."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class CalibrationBin(ReportPart):
    """The answers that had about the same probability, and how often they were true."""

    probability: float
    """Their mean."""
    observed: float
    images: int


class Threshold(ReportPart):
    """With two classes, a probability from which to answer the second, and what that gives."""

    wanted: float
    """The sensitivity that it was chosen for."""
    threshold: float
    sensitivity: float
    specificity: float
    precision: float | None = None
    sensitivity_interval: Interval | None = None


class Metrics(ReportPart):
    """One model's figures on one set of labelled images."""

    images: int
    groups: int
    """An image with no group counts as a group of its own."""
    not_a_number: int = 0
    """The images for which the model gave NaN."""
    noise: float | None = None
    """In a private run, the deviation of the noise on each count of right or wrong answers. The
    intervals include it, a figure that it swamps is None, and a class it hides has 0 images."""
    accuracy: float | None = None
    """With multi-label data, the share of all yes-or-no answers that are right."""
    balanced_accuracy: float | None = None
    auroc: float | None = None
    auprc: float | None = None
    f1: float | None = None
    loss: float | None = None
    """Without class weights."""
    recall: tuple[float | None, ...] = ()
    precision: tuple[float | None, ...] = ()
    confusion: tuple[tuple[int, ...], ...] | None = None
    """A row for each true class, and a column for each answer. With multi-label data, each class's
    row is its true negatives, false positives, false negatives and true positives. None for a
    single label of more than 200 classes."""
    class_images: tuple[int, ...] = ()
    class_groups: tuple[int, ...] = ()
    class_auroc: tuple[float | None, ...] = ()
    class_auprc: tuple[float | None, ...] = ()
    area_error: float | None = None
    """The most by which `auroc` or `auprc` can differ from its value on the exact scores."""
    intervals: dict[str, Interval] = {}
    """By the name of the field, from `accuracy` to `f1`."""
    recall_intervals: tuple[Interval | None, ...] = ()
    precision_intervals: tuple[Interval | None, ...] = ()
    roc: tuple[Points, ...] = ()
    """For each class, its false positive rate against its recall. A class that has no curve has
    no points, and past 100 classes the list is empty."""
    precision_recall: tuple[Points, ...] = ()
    """For each class, its recall against its precision."""
    calibration: tuple[CalibrationBin, ...] = ()
    calibration_error: float | None = None
    thresholds: tuple[Threshold, ...] = ()

    def value(self, metric: str) -> float | None:
        """The figure that a value of `evaluation.metric` names. None for a later release's."""
        value = getattr(self, metric.replace("-", "_"), None)
        return value if isinstance(value, float) else None

    def interval(self, metric: str) -> Interval | None:
        return self.intervals.get(metric.replace("-", "_"))

    def fits(self, classes: int, is_multi_label: bool) -> bool:
        """Whether these can be the figures of such a run. A list by class may be empty."""
        rows = self.confusion or ()
        lists = (
            *(self.recall, self.precision, self.recall_intervals, self.precision_intervals),
            *(self.class_images, self.class_groups, self.class_auroc, self.class_auprc),
            *(self.roc, self.precision_recall, rows),
        )
        return (
            all(len(by_class) in (0, classes) for by_class in lists)
            and all(len(row) == (4 if is_multi_label else classes) for row in rows)
            and all(0 <= count <= self.images for count in self.class_images)
            and all(0 <= (recall or 0) <= 1 for recall in self.recall)
        )


class SiteEvaluation(ReportPart):
    """The figures on one client's held-out images. They have no curves and no thresholds."""

    joint: Metrics | None = None
    """None if the client did not test the final model."""
    alone: Metrics | None = None
    """Of its audition model, if it has one."""
    gain: float | None = None
    """`joint` less `alone`, in the run's metric."""
    gain_interval: Interval | None = None


class Evaluation(ReportPart):
    """The figures of a run's final model."""

    metric: str
    round: int
    """The round whose model it is."""
    pooled: Metrics | None = None
    """On all clients' held-out images together."""
    sites: dict[str, SiteEvaluation] = {}
    test: Metrics | None = None
    """On `data.test`."""
    warnings: tuple[str, ...] = ()
    """What is wrong with the model, and what to try. They come before any figure."""
    notes: tuple[str, ...] = ()
    """What a reader of the figures should know."""
