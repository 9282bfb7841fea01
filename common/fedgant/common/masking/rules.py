"""Which sums the coordinator may read. It keeps to these rules, and each client checks them."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal, get_args

from fedgant.common.config.settings import FederationSettings
from fedgant.common.limits import MAX_MASKING_CLIENTS, MIN_SUMMED

Stage = Literal["keys", "shares", "diff", "signature", "unmasking"]
STAGES: tuple[Stage, ...] = get_args(Stage)
"""Of a round, in order. Each is named for what the clients send in it."""

SITTING_OUT = {
    "range": "it has a value that is too large to mask; if training diverged, lower the lr",
    "same-model": "its client has masked a diff of the very same model before",
    "lost": "its client has lost its keys or its diff",
    "refused": "its client has refused a request as unsafe, and that client's log says why",
}
"""What a client may say in place of an answer, and why its diff then does not count."""

MAX_WEIGHT_RATIO = 50
"""In any sum that can be read, the heaviest diff weighs at most this many times the third."""

_ROUNDING = 1e-9


def fixed_quorum(federation: FederationSettings) -> int:
    """It follows from the terms alone, since no client can check which seats are revoked."""
    return max(MIN_SUMMED, federation.picks // 2 + 1, federation.quorum or 0)


def least_threshold(members: int, quorum: int) -> int:
    """With no more than half, two halves could be told different stories of who dropped out."""
    return max(MIN_SUMMED, quorum, members // 2 + 1)


def max_weight(weights: Sequence[float], threshold: int) -> float:
    """The limit that holds whoever drops out, as long as `threshold` clients are left.

    At worst the heaviest is left with the lightest others.
    """
    return MAX_WEIGHT_RATIO * sorted(weights)[threshold - MIN_SUMMED]


def problem_with(
    weights: Sequence[float], samples: Sequence[int], threshold: int, quorum: int
) -> str | None:
    """Why a client must not mask for a roster with these weights, counts and threshold, if so."""
    members, least = len(weights), least_threshold(len(weights), quorum)
    if members < least:
        return f"a sum needs {least} clients, and it lists {members}"
    # Stand-ins may come on top of those that were picked.
    if members > 2 * MAX_MASKING_CLIENTS:
        return f"it lists {members:,} clients, which no round can have"
    if not least <= threshold <= members:
        return f"its threshold is {threshold}, and must be from {least} to {members}"
    if not (all(weight > 0 for weight in weights) and math.isfinite(sum(weights))):
        return "not all of its weights are positive numbers"
    if max(weights) > max_weight(weights, threshold):
        return "its weights are so unequal that the sum would show one or two diffs"
    # FedAvg's caps and its lambda only bring the weights closer together than the counts.
    for (weight, count), (other, others) in itertools.permutations(
        zip(weights, samples, strict=True), 2
    ):
        if weight / other > max(count / max(others, 1), 1) * (1 + _ROUNDING):
            return "one client outweighs another by more than their numbers of images allow"
    return None
