"""How good the model is, arranged for the page, the workbook and the terminal."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import TypeVar

from fedgant.common.documents.evaluation import Interval, Metrics
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import is_judged
from fedgant.common.metrics import CHOSEN_METRICS, ChosenMetric, chosen_metric
from fedgant.server.presentation import MOST_LINES

Item = TypeVar("Item")

_IMBALANCE = 2
"""Classes are unequal once the commonest has more than this many times the images of the rarest."""

_MEANINGS = {
    "accuracy": "How often the model's answer is right.",
    "balanced-accuracy": "How often it is right when a rare class counts as much as a common one.",
    "auroc": "How often it rates an image of a class above an image that is not of that class.",
    "auprc": "How often its finds are true, averaged from finding a few to finding them all.",
    "f1": "High only if it finds most images of a class, and raises few false alarms.",
}
_MULTI_LABEL_MEANINGS = {
    "accuracy": "How often its yes or no for a class is right.",
    "balanced-accuracy": "How often it is right when a rare yes counts as much as a common no.",
}


@dataclass(frozen=True)
class Headline:
    """One figure for all the classes together."""

    metric: ChosenMetric
    meaning: str
    value: float | None
    interval: Interval | None
    unskilled: float | None
    """What a model would score that never looked at the images."""


@dataclass(frozen=True)
class ClassFigures:
    index: int
    name: str
    images: int | None
    groups: int | None
    recall: float | None
    recall_interval: Interval | None
    precision: float | None
    precision_interval: Interval | None
    auroc: float | None
    auprc: float | None
    found: int | None
    """Its images that the model names as such."""
    false_alarms: int | None
    """The other images that the model gives its name."""


@dataclass(frozen=True)
class Mistake:
    """How many images of one class the model takes for another."""

    truth: str
    answer: str
    images: int
    fraction: float


@dataclass(frozen=True)
class Tested:
    """The final model's figures on one set of images."""

    is_held_out: bool
    metrics: Metrics
    names: Sequence[str]
    is_multi_label: bool

    @property
    def label(self) -> str:
        return "held-out" if self.is_held_out else "test"

    @property
    def place(self) -> str:
        return "the clients' held-out images" if self.is_held_out else "the real test images"

    @property
    def about(self) -> str:
        """It goes before a count."""
        return "about " if self.metrics.noise else ""

    @property
    def has_groups(self) -> bool:
        return self.metrics.groups < self.metrics.images

    @property
    def is_imbalanced(self) -> bool:
        """Whether accuracy would mislead. With several labels, most answers are an easy no."""
        counts = [count for count in self.metrics.class_images if count] or [0]
        return self.is_multi_label or max(counts) > _IMBALANCE * min(counts)

    @property
    def positive(self) -> ClassFigures | None:
        """With two classes and one label an image, the second, which is the one to find."""
        return self.classes[1] if len(self.names) == 2 and not self.is_multi_label else None

    @cached_property
    def classes(self) -> list[ClassFigures]:
        metrics = self.metrics
        return [
            ClassFigures(
                index,
                name,
                self._images_of(index),
                _at(metrics.class_groups, index),
                _at(metrics.recall, index),
                _at(metrics.recall_intervals, index),
                _at(metrics.precision, index),
                _at(metrics.precision_intervals, index),
                _at(metrics.class_auroc, index),
                _at(metrics.class_auprc, index),
                *self._found_and_false_alarms(index),
            )
            for index, name in enumerate(self.names)
        ]

    @property
    def with_curves(self) -> list[ClassFigures]:
        """The classes to draw. Among many, those that the model tells from the rest worst."""
        weakest = self.weakest("auroc", MOST_LINES)
        if self.positive:
            return [figures for figures in weakest if figures == self.positive]
        return weakest if len(self.names) > MOST_LINES else sorted(weakest, key=lambda c: c.index)

    def weakest(self, field: str, most: int) -> list[ClassFigures]:
        """The classes with the lowest `field`, among those for which it is defined."""
        defined = (figures for figures in self.classes if getattr(figures, field) is not None)
        return heapq.nsmallest(most, defined, key=lambda figures: getattr(figures, field))

    def mistakes(self, most: int) -> list[Mistake]:
        """The commonest mistakes first. Multi-label data has no class to be taken for another."""
        rows = () if self.is_multi_label else self.metrics.confusion or ()
        cells = (
            (truth, answer)
            for truth, row in enumerate(rows)
            for answer, count in enumerate(row)
            if count and truth != answer
        )
        return [
            Mistake(self.names[t], self.names[a], rows[t][a], rows[t][a] / sum(rows[t]))
            for t, a in heapq.nlargest(most, cells, key=lambda cell: rows[cell[0]][cell[1]])
        ]

    def headline(self, metric: ChosenMetric) -> Headline:
        meanings = _MEANINGS | (_MULTI_LABEL_MEANINGS if self.is_multi_label else {})
        value = self.metrics.value(metric.name)
        return Headline(
            metric,
            meanings.get(metric.name, ""),
            value,
            self.metrics.interval(metric.name),
            None if value is None else self._unskilled().get(metric.name),
        )

    def _unskilled(self) -> dict[str, float]:
        rates = [count and count / self.metrics.images for count in self.metrics.class_images]
        if not (present := [rate for rate in rates if rate]):
            return {}
        if self.is_multi_label:
            accuracy, balanced = fmean(max(rate, 1 - rate) for rate in rates), 0.5
        else:
            accuracy, balanced = max(rates), 1 / len(present)
        auprc = rates[1] if self.positive else fmean([r for r in present if r < 1] or [1])
        return {"accuracy": accuracy, "balanced-accuracy": balanced, "auroc": 0.5, "auprc": auprc}

    def _images_of(self, index: int) -> int | None:
        """A class that the noise hides may well have some."""
        images = _at(self.metrics.class_images, index)
        return None if self.metrics.noise and not images else images

    def _found_and_false_alarms(self, index: int) -> tuple[int | None, int | None]:
        if not (rows := self.metrics.confusion):
            recall = _at(self.metrics.recall, index)
            images = _at(self.metrics.class_images, index)
            return round(recall * images) if images and recall is not None else None, None
        if self.is_multi_label:
            _, false_alarms, _, found = rows[index]
            return found, false_alarms
        found = rows[index][index]
        return found, sum(row[index] for row in rows) - found


@dataclass(frozen=True)
class Quality:
    """A report's evaluation, by the set of images."""

    metric: ChosenMetric
    sets: list[Tested]
    """The one that the run was judged on comes first."""
    kept_round: int | None
    """The round whose model is the result, if it was chosen as the best."""

    @classmethod
    def of(cls, report: Report) -> "Quality | None":
        if not (evaluation := report.evaluation):
            return None
        is_multi_label = report.images.is_multi_label
        sets = [
            Tested(is_held_out, metrics, report.images.classes, is_multi_label)
            for is_held_out, metrics in ((True, evaluation.pooled), (False, evaluation.test))
            if metrics
        ]
        settings = report.settings.get("evaluation")
        keeps_best = isinstance(settings, dict) and settings.get("keep") == "best"
        metric = chosen_metric(evaluation.metric)
        is_chosen = keeps_best and is_judged(metric, report.rounds)
        return cls(metric, sets, evaluation.round if is_chosen else None)

    @property
    def metrics(self) -> list[ChosenMetric]:
        """Every metric, with the run's own first."""
        return list(({self.metric.name: self.metric} | CHOSEN_METRICS).values())

    @property
    def is_judged_by_misleading_accuracy(self) -> bool:
        return self.metric.name == "accuracy" and any(t.is_imbalanced for t in self.sets[:1])

    @property
    def summary(self) -> Headline | None:
        """The one figure to quote. It is never the accuracy on unequal classes."""
        if not self.sets:
            return None
        tested, metric = self.sets[0], self.metric
        if self.is_judged_by_misleading_accuracy:
            metric = CHOSEN_METRICS["balanced-accuracy"]
        return headline if (headline := tested.headline(metric)).value is not None else None


def _at(by_class: Sequence[Item], index: int) -> Item | None:
    return by_class[index] if by_class else None
