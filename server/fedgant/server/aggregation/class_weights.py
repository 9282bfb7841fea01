"""Balanced class weights, from the counts of all clients together."""

import math
from collections.abc import Sequence

from fedgant.common.config.settings import MAX_CLASS_WEIGHT
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.privacy.budget import Budget, class_count_sensitivity
from fedgant.common.privacy.summary import COUNT_WEIGHT, deviation
from fedgant.server.logic.state import State


def balanced_weights(state: State) -> tuple[float, ...]:
    """The weights that follow from the counts on record. With no counts, each is 1."""
    plan = state.charter.plan
    counted = [client for client in state.clients.values() if client.histogram]
    histograms = [client.histogram or () for client in counted]
    counts: list[float] = [sum(column) for column in zip(*histograms, strict=True)]
    if not counts:
        return (1.0,) * len(plan.images.classes)
    if plan.epsilon and any(state.plan_of(client.name).epsilon for client in counted):
        # The noise hides a smaller count, and a weight must not grow on noise alone.
        counts = [max(count, deviation(plan.epsilon) / COUNT_WEIGHT) for count in counts]
    if plan.privacy.epsilon:
        # The largest weight multiplies the training's noise, so it must not rest on a lost count.
        counts = [max(count, 2 * _deviation(plan)) for count in counts]
    weights = weights_from(counts, sum(client.samples for client in counted), plan.images)
    if plan.privacy.show_class_counts:
        return weights
    # Every client is told them, and exact ones give the pooled counts.
    return tuple(_within_limits(2.0 ** round(math.log2(weight))) for weight in weights)


def _deviation(plan: Plan) -> float:
    """Of one client's noisy count of one class, in a private run."""
    if plan.epsilon:
        return deviation(plan.epsilon) / COUNT_WEIGHT
    return class_count_sensitivity(plan.images) * Budget.of(plan).other_noise["class_counts"]


def weights_from(counts: Sequence[float], images: int, spec: ImageSpec) -> tuple[float, ...]:
    """The balanced weights for this many images, with these counts by class."""
    weights = _against_the_rest(counts, images) if spec.is_multi_label else _to_equal_totals(counts)
    return tuple(map(_within_limits, weights))


def _within_limits(weight: float) -> float:
    return min(max(weight, 1 / MAX_CLASS_WEIGHT), MAX_CLASS_WEIGHT)


def _to_equal_totals(counts: Sequence[float]) -> list[float]:
    """Gives each class that is present the same total weight, and the mean image a weight of 1."""
    each = sum(counts) / sum(count > 0 for count in counts)
    return [each / count if count else 1.0 for count in counts]


def _against_the_rest(counts: Sequence[float], images: int) -> list[float]:
    """Gives the images that have a class the same total weight as those that lack it."""
    return [(images - count) / count if 0 < count < images else 1.0 for count in counts]
