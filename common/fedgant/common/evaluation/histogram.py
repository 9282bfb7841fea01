"""One class's scores, counted on a fixed grid, and the figures that rest on their order.

An image's *score* for a class is the log-odds of the class's probability, which keeps apart what
a float would round to 0 or 1. The class's own images are its *positives*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedgant.common.evaluation.intervals import Flags, Floats, Integers

BINS_PER_UNIT = 1 << 22
"""Of the score's inverse hyperbolic sine. benchmarks/evaluation/ measures other grids."""
LAST_BIN = 90 * BINS_PER_UNIT
"""Only the very largest float32 logits give a score beyond it, which counts as in it."""


def bins_of(scores: Floats) -> Integers:
    bins: Integers = np.rint(np.arcsinh(scores) * BINS_PER_UNIT).astype(np.int64)
    return bins.clip(-LAST_BIN, LAST_BIN)


def score_at(position: Floats | Integers | float) -> Floats:
    """A whole position is the middle of that bin."""
    return np.sinh(np.divide(position, BINS_PER_UNIT))


@dataclass(frozen=True, eq=False)
class Histogram:
    """The bins that hold an image, from the highest score down. One bin's images count as tied."""

    bins: Integers
    positives: Floats
    negatives: Floats

    @classmethod
    def of(
        cls, bins: Integers, positives: Floats | Flags, negatives: Floats | Flags
    ) -> tuple["Histogram", Integers]:
        """Adds up counts by bin. Also returns where in the histogram each count went."""
        found, places = np.unique(-bins, return_inverse=True)
        counts = (np.bincount(places, side).astype(float) for side in (positives, negatives))
        return cls(-found, *counts), places

    @classmethod
    def merged(cls, parts: Sequence["Histogram"]) -> "Histogram":
        return cls.of(
            np.concatenate([part.bins for part in parts]),
            np.concatenate([part.positives for part in parts]),
            np.concatenate([part.negatives for part in parts]),
        )[0]

    def mirrored(self) -> "Histogram":
        """The histogram of the other of two classes."""
        return Histogram(-self.bins[::-1], self.negatives[::-1], self.positives[::-1])

    @property
    def has_both_sides(self) -> bool:
        """Without positives and negatives, none of the figures below is defined."""
        return bool(self.positives.any() and self.negatives.any())

    @cached_property
    def found(self) -> Floats:
        """The positives in each bin or above it."""
        return self.positives.cumsum()

    @cached_property
    def mistaken(self) -> Floats:
        """The negatives in each bin or above it."""
        return self.negatives.cumsum()

    @cached_property
    def precisions(self) -> Floats:
        return self.found / (self.found + self.mistaken)

    def area(self, metric: str) -> float:
        """`auroc`, or `auprc` as the average precision."""
        return min(float(self.positives @ self._merits(metric) / self.found[-1]), 1.0)

    def _merits(self, metric: str) -> Floats:
        """What a positive in each bin adds to the area, which is the mean over the positives."""
        if metric == "auprc":
            return self.precisions
        merits: Floats = 1 - (self.mistaken - self.negatives / 2) / self.mistaken[-1]
        return merits

    def influences(self, metric: str) -> tuple[Floats, Floats]:
        """How far one more positive, and one more negative, in each bin would move the area."""
        area, positives = self.area(metric), self.found[-1]
        own = (self._merits(metric) - area) / positives
        if metric == "auroc":
            return own, ((self.found - self.positives / 2) / positives - area) / self.mistaken[-1]
        # An image also changes the precision of every positive at or below its score.
        weights = self.positives / (self.found + self.mistaken) / positives
        raised = (weights * (1 - self.precisions))[::-1].cumsum()[::-1]
        lowered = (weights * self.precisions)[::-1].cumsum()[::-1]
        return own + raised, -lowered

    def variances(self, metric: str) -> tuple[float, float]:
        """The area's variance from the positives and from the negatives, were they independent."""
        of_positives, of_negatives = self.influences(metric)
        return float(self.positives @ of_positives**2), float(self.negatives @ of_negatives**2)

    def greatest_error(self, metric: str) -> float:
        """The most that the area could move, if the order within each bin were known."""
        if metric == "auroc":
            return float(self.positives @ self.negatives / 2 / self.found[-1] / self.mistaken[-1])
        found, mistaken = self.found - self.positives, self.mistaken - self.negatives
        best = self.found / np.maximum(self.found + mistaken, 1)
        worst = (found + 1) / (found + 1 + self.mistaken)
        errors = (
            self.positives @ (best - self.precisions),
            self.positives @ (self.precisions - worst),
        )
        return float(max(errors) / self.found[-1])
