"""A proportion, such as a class's recall, as the sums over groups that its interval needs."""

from typing import NamedTuple

import numpy as np

from fedgant.common.evaluation.intervals import Estimate, Floats, design_effect, wilson


class Proportion(NamedTuple):
    """Hits among trials. The squares and products are of each group's totals."""

    trials: float
    hits: float
    trial_squares: float
    hit_squares: float
    products: float
    groups: float
    groups_with_a_hit: float
    groups_with_a_miss: float

    @classmethod
    def of(cls, trials: Floats, hits: Floats) -> "Proportion":
        """Takes each group's totals."""
        return cls(
            trials.sum(),
            hits.sum(),
            float(trials @ trials),
            float(hits @ hits),
            float(trials @ hits),
            *(float(np.count_nonzero(some)) for some in (trials, hits, trials - hits)),
        )

    @property
    def value(self) -> float | None:
        return self.hits / self.trials if self.trials else None

    def estimate(self) -> Estimate:
        """There must be a trial."""
        value, worst = self.hits / self.trials, self.trial_squares / self.trials
        telling = min(self.groups_with_a_hit, self.groups_with_a_miss)
        squares = self.hit_squares - 2 * value * self.products + value**2 * self.trial_squares
        measured = worst
        if telling:
            measured = squares / (self.trials * value * (1 - value))
            # The hits of a rare class may come in large groups, among many lone misses.
            worst = max(worst, (1 - value) * self.hit_squares / self.hits)
        return wilson(value, self.trials / design_effect(measured, worst, telling))

    def is_possible(self) -> bool:
        misses = self.trials - self.hits
        return (
            self.groups <= self.trials <= self.trial_squares <= self.trials**2
            and self.groups_with_a_hit <= self.hits <= self.hit_squares <= self.hits**2
            and self.hit_squares
            <= self.products
            <= min(self.trial_squares, self.hits * self.trials)
            and self.groups_with_a_miss <= misses
            and max(self.groups_with_a_hit, self.groups_with_a_miss) <= self.groups
            and self.groups <= self.groups_with_a_hit + self.groups_with_a_miss
            and bool(self.hits) == bool(self.groups_with_a_hit)
            and bool(misses) == bool(self.groups_with_a_miss)
        )
