"""95% intervals that allow for the images of one group being alike.

Each is a score interval (Wilson's, or Newcombe's for AUROC), which stays wide when a small set
has no misses or no hits. Its number of images is divided by a *design effect*: 1 where a group's
images are unrelated, and the size of a group where they are as good as copies.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

Z = 1.959964
_PRIOR_GROUPS = 3
"""How many groups it takes before a measured design effect counts as much as the worst one."""


class Estimate(NamedTuple):
    """A figure from 0 to 1, with its interval."""

    value: float
    low: float
    high: float
    variance: float
    """It is above 0 even where the value is 0 or 1."""


def design_effect(measured: float, worst: float, groups: float) -> float:
    """Moves a design effect that was measured on few groups towards the worst that it could be."""
    # Few groups usually understate a variance, which Student's t allows for in the same way.
    understated = _PRIOR_GROUPS * max(measured - 1, 0) if groups else 0
    effect = (groups * measured + understated + _PRIOR_GROUPS * worst) / (groups + _PRIOR_GROUPS)
    return max(effect, 1.0)


def wilson(value: float, size: float) -> Estimate:
    """For a proportion of `size` independent trials."""
    centre = (value * size + Z**2 / 2) / (size + Z**2)
    reach = Z * math.sqrt(size * value * (1 - value) + Z**2 / 4) / (size + Z**2)
    smoothed = (value * size + 1) / (size + 2)
    return _around(value, centre - reach, centre + reach, smoothed * (1 - smoothed) / size)


def newcombe(auroc: float, positives: float, negatives: float, variance: float) -> Estimate:
    """For an AUROC. Hanley and McNeil's variance is raised to the measured one, if it is less."""

    def modelled(area: float) -> float:
        shared = (1 - area) / (2 - area) + area / (1 + area)
        pairs = 1 + ((positives + negatives) / 2 - 1) * shared
        return area * (1 - area) * pairs / (positives * negatives)

    fewer = min(positives, negatives)
    cautious = variance * (1 + _PRIOR_GROUPS / fewer)
    scale = max(1.0, cautious / modelled(auroc)) if 0 < auroc < 1 else 1.0

    def end(outside: float) -> float:
        inside = auroc
        for _ in range(40):
            middle = (inside + outside) / 2
            is_inside = (middle - auroc) ** 2 <= Z**2 * scale * modelled(middle)
            inside, outside = (middle, outside) if is_inside else (inside, middle)
        return outside

    return _around(auroc, end(0), end(1), scale * modelled((auroc * fewer + 0.5) / (fewer + 1)))


def mean_of(parts: Sequence[Estimate], overlap: float) -> Estimate:
    """For a mean over classes, whose variance is `overlap` times that of unrelated classes.

    Where one class has most of the variance, the mean keeps the lopsided shape of its interval.
    Where many share it, the mean is as good as normal.
    """
    values, lows, highs, variances = np.array(parts).T
    value, total = float(values.mean()), variances.sum()
    lopsided = np.square(variances / total).sum()
    below, above = (
        math.sqrt(overlap * (lopsided * (reach @ reach) + (1 - lopsided) * Z**2 * total))
        / len(parts)
        for reach in (values - lows, highs - values)
    )
    return _around(value, value - below, value + above, overlap * total / len(parts) ** 2)


def difference(first: Estimate, second: Estimate, correlation: float) -> tuple[float, float]:
    """For `first` less `second`, by squaring and adding the distances to their intervals' ends."""

    def reach(one: float, other: float) -> float:
        return math.sqrt(max(one**2 + other**2 - 2 * correlation * one * other, 0))

    value = first.value - second.value
    return (
        value - reach(first.value - first.low, second.high - second.value),
        value + reach(first.high - first.value, second.value - second.low),
    )


def _around(value: float, low: float, high: float, variance: float) -> Estimate:
    low, high = min(max(low, 0), value), max(min(high, 1), value)
    return Estimate(float(value), float(low), float(high), float(variance))
