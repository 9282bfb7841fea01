"""From noisy counts to figures, with intervals for both the noise and the luck of the images."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedgant.common.documents.evaluation import Interval, Metrics
from fedgant.common.evaluation.histogram import Histogram
from fedgant.common.evaluation.intervals import Estimate, Z, mean_of, newcombe, wilson
from fedgant.common.privacy.noisy_counts import NoisyCounts

_CLEAR = 4.0
"""A count of so many deviations is told from none, even among a thousand classes."""
MOST_NOISE = 0.125
"""A figure is swamped if the noise's deviation on it could be more."""
_OVERLAP = 2.0
"""Multi-label classes share their images, and how far they vary together is not sent."""


class _Figures:
    """Each is a mean of rates. A rate is its hits, its misses, and the deviations of the two."""

    def __init__(self, counts: NoisyCounts) -> None:
        self.counts, self.deviation = counts, counts.answers.deviation
        self.table = counts.answers.array.reshape(counts.classes, -1)
        self.is_binary = counts.classes == 2 and not counts.is_multi_label
        self._repeats = counts.classes if counts.is_multi_label else 1
        self.images = float(self.table.sum()) / self._repeats
        self.groups, noise = counts.groups.counts[0], counts.groups.deviation
        of_images = self.deviation * math.sqrt(self.table.size) / self._repeats
        self.has_groups = self.images - self.groups > 3 * math.hypot(noise, of_images)
        # Only the groups' number is sent, so each counts as copies, in sizes that are geometric.
        size = max(self.images / max(self.groups, noise), 1) if self.has_groups else 1
        self._effect = 2 * size - 1

    def mean(
        self, pairs: Sequence[Sequence[float]], cells: tuple[int, int] = (1, 1), effect: float = 1
    ) -> Estimate | None:
        """Of rates with these hits and misses, which are sums of so many cells."""
        (hits, misses), count = np.array(pairs, float).T, len(pairs)
        of_hits, of_misses = self.deviation**2 * np.array(cells)
        trials = hits + misses
        if (trials < _CLEAR * math.sqrt(of_hits + of_misses)).any():
            return None
        if math.sqrt((max(of_hits, of_misses) / trials**2).sum()) / count > MOST_NOISE:
            return None
        rates = hits / trials
        sizes = trials / self._effect / effect
        parts = [wilson(rate, size) for rate, size in zip(rates.clip(0, 1), sizes, strict=True)]
        overlap = _OVERLAP if self.counts.is_multi_label and count > 1 else 1
        noise = ((1 - rates) ** 2 * of_hits + rates**2 * of_misses) / trials**2
        # Dividing by a noisy count has longer tails than a normal error (Fieller, 1954).
        noise /= 1 - Z**2 * (of_hits + of_misses) / trials**2
        return _widened(mean_of(parts, overlap), float(rates.mean()), noise.sum() / count**2)

    def accuracy(self) -> Estimate | None:
        sides = self.table.reshape(-1, 2)
        return self.mean([sides.sum(0).tolist()], (len(sides), len(sides)), self._repeats)

    def balanced_accuracy(self) -> Estimate | None:
        """It needs every class: to leave out one that the noise hides would flatter the model."""
        return self.mean(self.table.reshape(-1, 2).tolist())

    def false_alarms(self) -> list[float] | None:
        if self.counts.is_multi_label:
            return list(self.table[:, 3])
        return list(self.table[::-1, 1]) if self.is_binary else None

    def f1(self) -> Estimate | None:
        if not (self.is_binary and (jaccard := self._jaccard())):
            return None
        value, low, high = (2 * share / (1 + share) for share in jaccard[:3])
        return Estimate(value, low, high, jaccard.variance * 4 / (1 + jaccard.value) ** 4)

    def _jaccard(self) -> Estimate | None:
        return self.mean([(self.table[1, 0], self.table[:, 1].sum())], (1, 2))

    def auroc(self) -> Estimate | None:
        if not (scores := self.counts.scores):
            return None
        negatives, positives = scores.array.reshape(2, -1)[:, ::-1]
        sizes = np.array([positives.sum(), negatives.sum()])
        if sizes.min() < _CLEAR * scores.deviation * math.sqrt(len(positives)):
            return None
        histogram = Histogram(-np.arange(len(positives)), positives, negatives)
        moves = np.square(histogram.influences("auroc")).sum(1) * scores.deviation**2
        noise = (moves / (1 - Z**2 * len(positives) * scores.deviation**2 / sizes**2)).sum()
        area = histogram.area("auroc")
        sampled = newcombe(max(area, 0), sizes[0] / self._effect, sizes[1] / self._effect, 0)
        value, low, high, variance = _widened(sampled, area, noise)
        # The order within a bin is not known, and the interval allows for the worst.
        ties = max(histogram.greatest_error("auroc"), 0)
        if ties + Z * math.sqrt(noise) > Z * MOST_NOISE:
            return None
        return Estimate(value, max(low - ties, 0), min(high + ties, 1), variance)


def _widened(sampled: Estimate, value: float, noise: float) -> Estimate:
    """Around `value`, which is clamped only now, and with a noise of this variance added."""
    value = min(max(value, 0), 1)
    below, above = (
        math.hypot(reach, Z * math.sqrt(noise))
        for reach in (sampled.value - sampled.low, sampled.high - sampled.value)
    )
    return Estimate(value, max(value - below, 0), min(value + above, 1), sampled.variance + noise)


def estimate_of(counts: NoisyCounts, metric: str) -> Estimate | None:
    return _estimates(_Figures(counts)).get(metric.replace("-", "_"))


def _estimates(figures: _Figures) -> dict[str, Estimate]:
    ways = figures.accuracy, figures.balanced_accuracy, figures.auroc, figures.f1
    return {way.__name__: estimate for way in ways if (estimate := way())}


def metrics_of(counts: NoisyCounts) -> Metrics:
    """A class that the noise hides has 0 images."""
    figures = _Figures(counts)
    estimates, table = _estimates(figures), figures.table
    recall = [figures.mean([row[:2]]) for row in table.tolist()]
    precision: list[Estimate | None] = [None] * counts.classes
    if alarms := figures.false_alarms():
        precision = [figures.mean([pair]) for pair in zip(table[:, 0], alarms, strict=True)]
    sizes = table[:, :2].sum(1)
    sizes = np.where(sizes >= _CLEAR * figures.deviation * math.sqrt(2), sizes, 0).astype(int)
    images = max(round(figures.images), int(sizes.max()), 1)
    values: dict[str, Any] = {name: estimate.value for name, estimate in estimates.items()}
    return Metrics(
        images=images,
        groups=min(max(figures.groups, 1), images) if figures.has_groups else images,
        noise=figures.deviation,
        recall=tuple(one and one.value for one in recall),
        precision=tuple(one and one.value for one in precision),
        confusion=_confusion(figures) if all(recall) else None,
        class_images=tuple(sizes.tolist()),
        intervals={name: (one.low, one.high) for name, one in estimates.items()},
        recall_intervals=tuple(_intervals(recall)),
        precision_intervals=tuple(_intervals(precision)),
        **values,
    )


def _intervals(estimates: Sequence[Estimate | None]) -> Iterator[Interval | None]:
    return ((one.low, one.high) if one else None for one in estimates)


def _confusion(figures: _Figures) -> tuple[tuple[int, ...], ...] | None:
    sides = figures.table.reshape(-1, 2)
    sizes = sides.sum(1).clip(0)
    right = sides[:, 0].clip(0, sizes)
    cells = np.stack([right, sizes - right], 1).astype(int).reshape(figures.table.shape).tolist()
    if figures.counts.is_multi_label:
        return tuple((passed, alarms, missed, found) for found, missed, passed, alarms in cells)
    return (tuple(cells[0]), tuple(cells[1][::-1])) if figures.is_binary else None
