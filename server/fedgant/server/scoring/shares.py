"""From Shapley values to shares, their intervals, and money."""

import math
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction

import torch
from torch import Tensor

from fedgant.server.scoring.shapley import balanced_mean

_RESAMPLES = 200
_INTERVAL = (0.025, 0.975)
_ROUNDING_NOISE = 1e-9
"""A Shapley value that is truly zero can come out this far from it."""


def participation(rounds_credited: int, rounds_picked: int) -> float:
    return rounds_credited / rounds_picked if rounds_picked else 1.0


def shares(shapley: Tensor, participations: Tensor) -> Tensor:
    """In proportion to max(phi, 0) * participation. All zero if nobody has earned anything."""
    earned = torch.where(shapley > _ROUNDING_NOISE, shapley, 0) * participations
    return earned / earned.sum() if earned.any() else earned


def share_intervals(by_image: Tensor, labels: Tensor, participations: Tensor, seed: int) -> Tensor:
    """Clients x 2: the 95% percentile bootstrap over test images, resampled within each class."""
    random = torch.Generator().manual_seed(seed)
    by_class = [(labels == label).nonzero()[:, 0] for label in labels.unique()]

    def resample() -> Tensor:
        drawn = torch.cat([m[torch.randint(len(m), m.shape, generator=random)] for m in by_class])
        return shares(balanced_mean(by_image[:, drawn], labels[drawn]), participations)

    resampled = torch.stack([resample() for _ in range(_RESAMPLES)])
    return resampled.quantile(torch.tensor(_INTERVAL, dtype=resampled.dtype), dim=0).T


def split_budget(budget: Decimal, parts: Sequence[float]) -> list[Decimal]:
    """To the cent, adding up exactly. The cents left by rounding go to the largest remainders."""
    total_cents, whole = int(budget * 100), sum(map(Fraction, parts))
    exact = [total_cents * Fraction(part) / whole for part in parts]
    cents = [math.floor(amount) for amount in exact]
    by_remainder = sorted(range(len(parts)), key=lambda index: cents[index] - exact[index])
    for index in by_remainder[: total_cents - sum(cents)]:
        cents[index] += 1
    return [Decimal(amount).scaleb(-2) for amount in cents]
