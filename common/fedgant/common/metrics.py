"""The metrics that say how good a model is, each declared once for all that measures or shows it.

A metric turns logits and labels into a statistic, and statistics merge: those of separate sets of
images give the statistic of all of them together. This module loads without torch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

if TYPE_CHECKING:
    from torch import Tensor

    from fedgant.common.learning_task import LearningTask

MetricValues = dict[str, float]
"""By the metric's name."""


class Statistic(Protocol):
    """A metric's value on some images, in a form that merges with that of other images."""

    @property
    def value(self) -> float: ...

    def merge(self, *others: Self) -> Self: ...


@dataclass(frozen=True)
class Mean:
    """A mean over images."""

    total: float
    images: int

    @classmethod
    def of(cls, value: float, images: int) -> "Mean":
        return cls(value * images, images)

    @property
    def value(self) -> float:
        return self.total / self.images

    def merge(self, *others: "Mean") -> "Mean":
        parts = (self, *others)
        return Mean(math.fsum(part.total for part in parts), sum(part.images for part in parts))


@dataclass(frozen=True)
class Curve:
    """A figure that each round has, and what it is called where it is shown."""

    field: str
    """Of `RoundStatus`."""
    heading: str
    legend: str
    tag: str
    """For TensorBoard."""
    site: str | None = None
    """The client's name, where the field has a value for each client."""
    is_on_training_data: bool = False


@dataclass(frozen=True)
class Metric:
    """A measure of a model, such as accuracy: how to compute it, and how to show it."""

    name: str
    """Under this name, a round's value on the test set is stored, and is in `RoundStatus`."""
    statistic: "Callable[[LearningTask, Tensor, Tensor], Statistic]"
    """From the task, the logits and the labels."""
    is_fraction: bool
    on_own_data: Curve | None = None
    """What the clients report of it, which is all that a run with no test set has."""

    @property
    def is_percent(self) -> bool:
        return self.is_fraction

    @property
    def label(self) -> str:
        return self.name.replace("_", " ")

    @property
    def title(self) -> str:
        return self.label.capitalize()

    @property
    def on_test_data(self) -> Curve:
        return Curve(self.name, f"Test {self.label}", "On real test images", f"{self.name}/test")

    @property
    def curves(self) -> tuple[Curve, ...]:
        return (self.on_test_data, self.on_own_data) if self.on_own_data else (self.on_test_data,)

    def format(self, value: float | None) -> str:
        """Formats a value of this metric. None gives an empty string."""
        return "" if value is None else format(value, ".1%" if self.is_fraction else ".3f")


def _accuracy(task: "LearningTask", logits: "Tensor", labels: "Tensor") -> Mean:
    return Mean(int(task.is_right(logits, labels).sum()), labels.numel())


def _loss(task: "LearningTask", logits: "Tensor", labels: "Tensor") -> Mean:
    return Mean.of(float(task.loss(logits, labels)), len(labels))


CLIENT_ACCURACY = Curve(
    field="client_accuracy",
    heading="Clients' accuracy",
    legend="On the clients' images, before the round",
    tag="accuracy/clients",
    is_on_training_data=True,
)
TRAIN_LOSS = Curve(
    field="train_loss",
    heading="Training loss",
    legend="On the clients' images, in training",
    tag="loss/train",
    is_on_training_data=True,
)

ACCURACY = Metric("accuracy", _accuracy, is_fraction=True, on_own_data=CLIENT_ACCURACY)
LOSS = Metric("loss", _loss, is_fraction=False, on_own_data=TRAIN_LOSS)
METRICS = (ACCURACY, LOSS)


def measure(task: "LearningTask", logits: "Tensor", labels: "Tensor") -> MetricValues:
    return {metric.name: metric.statistic(task, logits, labels).value for metric in METRICS}


@dataclass(frozen=True)
class ChosenMetric:
    """A value of `evaluation.metric`, and how to show it. Each runs from 0 to 1, the best."""

    name: str
    label: str
    is_percent: bool

    @property
    def title(self) -> str:
        return self.label[:1].upper() + self.label[1:]

    @property
    def on_test_data(self) -> Curve:
        if self.name == ACCURACY.name:
            return ACCURACY.on_test_data
        legend = ACCURACY.on_test_data.legend
        return Curve("test_metric", f"Test {self.label}", legend, f"{self._tag}/test")

    @property
    def on_held_out(self) -> Curve:
        legend = "On all held-out images"
        return Curve("held_out", f"Held-out {self.label}", legend, f"{self._tag}/held_out")

    @property
    def curves(self) -> tuple[Curve, ...]:
        return self.on_held_out, self.on_test_data

    def at_site(self, site: str) -> Curve:
        return Curve("held_out_by_site", site, site, f"{self._tag}_by_site/{site}", site)

    def format(self, value: float | None) -> str:
        """Formats a value of this metric. None gives an empty string."""
        return "" if value is None else format(value, ".1%" if self.is_percent else ".3f")

    def format_interval(self, interval: tuple[float, float] | None) -> str:
        return " to ".join(map(self.format, interval or ()))

    def format_gain(self, gain: float | None) -> str:
        """Formats a difference of two values. For a percentage, that is in points."""
        if gain is None:
            return ""
        return format(100 * gain, "+z.1f") if self.is_percent else format(gain, "+z.3f")

    @property
    def _tag(self) -> str:
        return self.name.replace("-", "_")


CHOSEN_METRICS = {
    metric.name: metric
    for metric in (
        ChosenMetric("accuracy", "accuracy", is_percent=True),
        ChosenMetric("balanced-accuracy", "balanced accuracy", is_percent=True),
        ChosenMetric("auroc", "AUROC", is_percent=False),
        ChosenMetric("auprc", "AUPRC", is_percent=False),
        ChosenMetric("f1", "F1", is_percent=False),
    )
}


def chosen_metric(name: str) -> ChosenMetric:
    """The metric of this name. One from a later release is shown under its name."""
    return CHOSEN_METRICS.get(name) or ChosenMetric(name, name, is_percent=False)
