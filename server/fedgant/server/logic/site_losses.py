"""Each site's own training loss, which the pooled one can hide."""

import math
from collections.abc import Mapping
from statistics import median
from typing import Literal

from fedgant.common.config.privacy import PrivacySettings
from fedgant.common.names import natural_order
from fedgant.common.plan import ImageSpec
from fedgant.server.logic.state import Round, State

Far = Literal["high-loss", "low-loss"]

_HIGH_RATIO = 10
_LOW_RATIO = 1000
"""A site with few classes often has a hundredth of the others' loss, and nothing is wrong."""
_MOST_GAP = 1.0


def hidden_by(privacy: PrivacySettings) -> str:
    """The key of the setting that hides these losses, or an empty string."""
    if privacy.epsilon:
        return "privacy.epsilon"
    if privacy.secure_aggregation:
        return "privacy.secure_aggregation"
    return "" if privacy.show_class_counts else "privacy.show_class_counts"


def losses_in(state: State, round_: Round, only: str = "") -> dict[str, float]:
    if hidden_by(state.settings.privacy):
        return {}
    names = round_.diffs.keys() & {only} if only else round_.diffs
    return {name: loss for name in names for loss in round_.diffs[name].epoch_losses[-1:]}


def in_order(figures: Mapping[str, float]) -> dict[str, float]:
    return {name: figures[name] for name in sorted(figures, key=natural_order)}


def far_from_the_others(losses: Mapping[str, float], images: ImageSpec) -> dict[str, Far]:
    """The sites whose loss is far from the median of the other sites'."""
    ranked = sorted(losses.values())
    # A training step of the user's own may have a loss that is not a distance from zero.
    if len(ranked) < 2 or ranked[0] < 0:
        return {}
    # Between small losses a ratio says nothing, so they must also differ by half a guess's loss.
    gap = min(math.log(2 if images.is_multi_label else len(images.classes)) / 2, _MOST_GAP)
    above_the_lowest, below_the_highest = median(ranked[1:]), median(ranked[:-1])
    high = max(below_the_highest * _HIGH_RATIO, below_the_highest + gap)
    low = min(above_the_lowest / _LOW_RATIO, above_the_lowest - gap)
    return {
        name: "high-loss" if loss > high else "low-loss"
        for name, loss in losses.items()
        if not low <= loss <= high
    }
