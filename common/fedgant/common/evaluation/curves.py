"""What happens as the threshold moves: the curves, and thresholds for wanted sensitivities."""

import math

import numpy as np

from fedgant.common.documents.evaluation import Points, Threshold
from fedgant.common.evaluation.histogram import Histogram, score_at
from fedgant.common.evaluation.intervals import Floats, wilson

WANTED_SENSITIVITIES = (0.8, 0.9, 0.95, 0.99)


def roc_curve(histogram: Histogram, most: int) -> Points:
    found, mistaken = np.append(0, histogram.found), np.append(0, histogram.mistaken)
    return _thinned(mistaken / mistaken[-1], found / found[-1], most)


def precision_recall_curve(histogram: Histogram, most: int) -> Points:
    recalls, precisions = histogram.found / histogram.found[-1], histogram.precisions
    return _thinned(np.append(0, recalls), np.append(precisions[0], precisions), most)


def _thinned(x: Floats, y: Floats, most: int) -> Points:
    """Keeps the ends and the corners or, of too many, those evenly spread along the curve."""
    is_between = ((x[:-2] == x[2:]) | ((y[:-2] == y[2:]) & (y[:-2] == y[1:-1]))).nonzero()[0] + 1
    x, y = np.delete(x, is_between), np.delete(y, is_between)
    if len(x) > most:
        length = np.append(0, np.hypot(np.diff(x), np.diff(y)).cumsum())
        kept = np.unique(length.searchsorted(np.linspace(0, length[-1], most)))
        x, y = x[kept], y[kept]
    return tuple(zip(x.round(4).tolist(), y.round(4).tolist(), strict=True))


def score_of(probability: float) -> float:
    """A threshold is applied to scores, since a probability near 1 has too few digits."""
    if probability in (0, 1):
        return math.inf if probability else -math.inf
    return math.log(probability) - math.log1p(-probability)


def threshold_for(wanted: float, histogram: Histogram, independent_positives: float) -> Threshold:
    """A threshold that finds at least the wanted share of the positives, and no more than it must.

    Its figures come from applying the very number that it states.
    """
    positives, negatives = histogram.found[-1], histogram.mistaken[-1]
    place = int(np.argmax(histogram.found / positives >= wanted))
    high = float(score_at(histogram.bins[place] - 0.5))
    is_last = place + 1 == len(histogram.bins)
    low = high - 1 if is_last else float(score_at(histogram.bins[place + 1] + 0.5))
    threshold = _probability_between(low, high)
    is_above = score_at(histogram.bins) >= score_of(threshold)
    found, mistaken = histogram.positives @ is_above, histogram.negatives @ is_above
    sensitivity = wilson(found / positives, independent_positives)
    return Threshold(
        wanted=wanted,
        threshold=threshold,
        sensitivity=sensitivity.value,
        specificity=1 - mistaken / negatives,
        precision=found / (found + mistaken),
        sensitivity_interval=(sensitivity.low, sensitivity.high),
    )


def _probability_between(low: float, high: float) -> float:
    """A short one, well clear of both scores, since another device rounds a little differently.

    Where no float lies between them, it is the nearest below.
    """
    middle, margin = (low + high) / 2, (high - low) / 4
    probability = math.exp(-np.logaddexp(0, -middle))
    for digits in range(1, 17):
        short = float(f"{probability:.{digits}g}")
        if abs(score_of(short) - middle) <= margin:
            return short
    while score_of(probability) > high:
        probability = math.nextafter(probability, 0)
    return probability
