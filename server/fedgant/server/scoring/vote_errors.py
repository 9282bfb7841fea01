"""How far the votes' shares may be from the true ones, and how far that moves them to equal.

The constants are fitted to exact retraining on the benchmarks' tuning suites, and
server/README.md states the rules.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_MOST_CASES = 20
"""More cases of a class make its test surer, but not the voting game, nor the auditions."""
_CASES_IN_SUMMARIES = 6
_TRUST_IN_SPREAD = 3.0
_NOISY_VARIANCES, _NOISY_DOUBT = 1.5, 2.0
"""With noisy auditions: factors on the variances, and a further one for the move to equal."""
_CLEAR = 0.001
_DEVIATIONS = 3.0
_GAPS = 2.0
# These are in equal shares.
_LEAST_ERROR = 0.1
_ERROR_OF_SHORT_AUDITIONS = 1.0
_ERROR_BY_HEAD_START, _MOST_BY_HEAD_START = 15.0, 2.0

_TINY = 1e-6
"""Members who all add nothing get equal shares, and no rounding decides among them."""


@dataclass(frozen=True)
class Doubts:
    """What is known of a vote's error, apart from what its test images show."""

    cases: Tensor
    """For each class, the real cases that its images are made from. 0 stands for summaries."""
    gaps: Tensor
    """For each member, how far its share moves if votes are weighed the other way."""
    head_start: float = 0
    """What the starting model knows, as a part of the way from guessing to always being right."""
    untested: float = 0
    """The part of the members' classes that have no test image."""
    are_auditions_short: bool = False
    are_auditions_noisy: bool = False


@dataclass(frozen=True)
class Estimate:
    """Each member's share, and the ends of its interval."""

    shares: Tensor
    lows: Tensor
    highs: Tensor
    moved: float
    """The part of the way to an equal split that the shares were moved."""


def plain_shares(shapley: Tensor) -> Tensor:
    """The shares in proportion to the positive Shapley values."""
    return _earned(shapley) / _earned(shapley).sum()


def estimate_shares(
    by_image: Tensor, labels: Tensor, weights: Tensor, best_gain: float, doubts: Doubts
) -> Estimate:
    """Estimates the shares from each member's Shapley value on each test image.

    `best_gain` is the most by which the members beat a guess, each alone or all together.
    """
    equal, plain = 1 / len(by_image), plain_shares(by_image @ weights)
    if equal == 1:
        return Estimate(plain, plain, plain, moved=0)
    # A member that only spoils fewer votes than the rest has a positive value, and no worth.
    worth = min(float(_earned(by_image @ weights).sum()), max(best_gain, _TINY))
    variances = _variances(by_image, labels, weights, doubts.cases) / worth**2
    noise, spread = variances.sum(), (plain - equal).square().sum()
    if doubts.are_auditions_noisy:
        variances, noise = _NOISY_VARIANCES * variances, _NOISY_VARIANCES * _NOISY_DOUBT * noise
    # Steep, so that a clear result is not moved, and a worthless member then gets nothing.
    doubt = float(noise**4 / (noise**4 + _TRUST_IN_SPREAD * spread**4))
    moved = max(doubt - _CLEAR, 0) / (1 - _CLEAR)
    shares = plain + moved * (equal - plain)
    by_head_start = min(_ERROR_BY_HEAD_START * max(doubts.head_start, 0), _MOST_BY_HEAD_START)
    by_length = _ERROR_OF_SHORT_AUDITIONS if doubts.are_auditions_short else 0
    squares = (
        _DEVIATIONS**2 * variances
        + (_GAPS * doubts.gaps) ** 2
        + (_LEAST_ERROR**2 + by_head_start**2 + by_length**2) * equal**2
    )
    lows, highs = (shares - squares.sqrt()).clamp_min(0), (shares + squares.sqrt()).clamp_max(1)
    # Any member may hold all the worth of the untested classes, or none of it.
    tested = 1 - doubts.untested
    return Estimate(shares, tested * lows, 1 - tested * (1 - highs), moved)


def _variances(by_image: Tensor, labels: Tensor, weights: Tensor, cases: Tensor) -> Tensor:
    """Of what each member adds beyond its plain share, if each real case were one test image."""
    shapley, members = by_image @ weights, len(by_image)
    surplus = by_image - plain_shares(shapley)[:, None] * by_image.sum(0)
    draws = torch.where(cases > 0, cases, _CASES_IN_SUMMARIES).clamp_max(_MOST_CASES)
    draws = torch.minimum(draws[labels], torch.bincount(labels)[labels]).double()
    # A few cases on which all agree do not show that all would agree on the next.
    squares = surplus.square() + 1 / members**2 / draws
    return squares @ (weights / draws) / len(labels.unique())


def _earned(shapley: Tensor) -> Tensor:
    positive = shapley.clamp_min(0)
    return positive + (_TINY - positive.sum()).clamp_min(0)
