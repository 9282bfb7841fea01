"""A model's answers for labelled images, image by image. Nothing here leaves a site."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedgant.common.config.settings import AREAS
from fedgant.common.evaluation.histogram import Histogram, bins_of
from fedgant.common.evaluation.intervals import Flags, Floats, Integers

MAX_SCORES = 5_000_000
MAX_SCORED_CLASSES = 1000
"""Past either limit there are no histograms, and so no AUROC, AUPRC, curves or thresholds."""
MEANS = ("balanced-accuracy", "f1", *AREAS)
"""The metrics that are means over classes."""
_LOGITS_AT_ONCE = 1 << 20


def scored_classes(images: float, classes: int, is_multi_label: bool) -> range:
    """The classes that have a histogram. Of two, the first one's is the mirror of the second's."""
    scored = range(1 if classes == 2 and not is_multi_label else 0, classes)
    is_within = classes <= MAX_SCORED_CLASSES and images * len(scored) <= MAX_SCORES
    return scored if is_within else range(0)


def scores_of(logits: Tensor, is_multi_label: bool) -> Tensor:
    """The log-odds of each class's probability. They keep their order however sure a model is."""
    logits = logits.double()
    if is_multi_label:
        return logits
    largest, top = logits.max(1, keepdim=True)
    shifted = logits - largest
    powers = shifted.exp()
    scores = shifted - (powers.sum(1, keepdim=True) - powers).log()
    # That subtraction would lose the small terms beside the largest one.
    return scores.scatter(1, top, -shifted.scatter(1, top, -torch.inf).logsumexp(1, keepdim=True))


class Answers:
    """An infinite logit counts as the largest or the lowest float32, and NaN as the lowest."""

    def __init__(self, logits: Tensor, labels: Tensor, groups: Tensor | None) -> None:
        logits = logits.detach().cpu().float()
        self.images, self.classes = logits.shape
        self.is_multi_label = labels.ndim == 2
        self.not_a_number = int(logits.isnan().any(1).sum())
        self.logits = logits.nan_to_num(torch.finfo(torch.float32).min)
        self.labels: Integers = labels.cpu().long().numpy()
        self.given: Integers | Flags = (
            self.logits > 0 if self.is_multi_label else self.logits.argmax(1)
        ).numpy()
        ids = np.arange(self.images) if groups is None else groups.cpu().numpy()
        distinct, self.group_of = np.unique(ids, return_inverse=True)
        self.groups = len(distinct)
        self.scored = scored_classes(self.images, self.classes, self.is_multi_label)

    def by_group(self, values: Floats | Flags | Integers) -> Floats:
        """Adds up a value of each image."""
        return np.bincount(self.group_of, values, self.groups).astype(float, copy=False)

    def accuracy(self) -> tuple[Floats, Floats]:
        """Each group's labels, and how many of them were answered rightly."""
        right = (self.given == self.labels).reshape(self.images, self._labels_each)
        sizes = self.by_group(np.ones(self.images))
        return sizes * self._labels_each, self.by_group(right.sum(1))

    @property
    def _labels_each(self) -> int:
        return self.classes if self.is_multi_label else 1

    def in_chunks(self) -> Iterator[tuple[Floats, Flags]]:
        """The scores and the truth, as images x classes, for a bounded number of images."""
        step = max(_LOGITS_AT_ONCE // self.classes, 1)
        for start in range(0, self.images, step):
            labels = self.labels[start : start + step]
            truth = (
                labels > 0 if self.is_multi_label else labels[:, None] == np.arange(self.classes)
            )
            yield scores_of(self.logits[start : start + step], self.is_multi_label).numpy(), truth

    def by_class(self) -> Iterator["ClassAnswers"]:
        bins = bins_of(scores_of(self.logits, self.is_multi_label).numpy()) if self.scored else None
        for index in range(self.classes):
            if self.is_multi_label:
                truth, given = self.labels[:, index] > 0, self.given[:, index] > 0
            else:
                truth, given = self.labels == index, self.given == index
            own = bins[:, index] if bins is not None and index in self.scored else None
            yield ClassAnswers(self, index, truth, given, own)


@dataclass
class ClassAnswers:
    """The answers to one question: does the image have this class?"""

    whole: Answers
    index: int
    truth: Flags
    given: Flags
    bins: Integers | None

    @cached_property
    def proportions(self) -> dict[str, tuple[Floats, Floats]]:
        """Each group's trials and hits. F1 follows from Jaccard's index."""
        own, given, found = map(
            self.whole.by_group, (self.truth, self.given, self.truth & self.given)
        )
        proportions = {
            "recall": (own, found),
            "precision": (given, found),
            "jaccard": (own + given - found, found),
        }
        if self.whole.is_multi_label:
            others = self.whole.by_group(~self.truth)
            proportions["specificity"] = others, others - given + found
        return proportions

    @cached_property
    def histogram(self) -> tuple[Histogram, Integers] | None:
        """With each image's place in it."""
        return None if self.bins is None else Histogram.of(self.bins, self.truth, ~self.truth)

    def image_influences(self, area: str) -> Floats | None:
        if not (self.histogram and self.histogram[0].has_both_sides):
            return None
        histogram, places = self.histogram
        of_positives, of_negatives = histogram.influences(area)
        return np.where(self.truth, of_positives[places], of_negatives[places])

    def influences(self, metric: str) -> list[Floats]:
        """How far each group moves each term that this class adds to a metric's mean."""
        if metric in AREAS:
            by_image = self.image_influences(metric)
            return [] if by_image is None else [self.whole.by_group(by_image)]
        if not self.truth.any():
            return []
        if metric == "f1":
            if self.whole.classes == 2 and not self.whole.is_multi_label and not self.index:
                return []
            either, found = self.proportions["jaccard"]
            return [influences_on(either + found, 2 * found)]
        if not self.whole.is_multi_label:
            return [influences_on(*self.proportions["recall"])]
        sides = () if self.truth.all() else ("recall", "specificity")
        return [influences_on(*self.proportions[side]) for side in sides]


def influences_on(trials: Floats, hits: Floats) -> Floats:
    """How far each group moves a proportion."""
    influences: Floats = (hits - trials * hits.sum() / trials.sum()) / trials.sum()
    return influences
