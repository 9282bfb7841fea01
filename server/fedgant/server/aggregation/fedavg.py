"""FedAvg over whole state dicts.

Weighted by sample count, it is the rule of McMahan et al., "Communication-efficient learning of
deep networks from decentralized data" (2017). With a fixed lambda, it is that of *Practicing
Federated Learning*.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from statistics import median

import torch
from torch import Tensor

from fedgant.common.config.settings import FederationSettings
from fedgant.common.tensors import Tensors

COUNT_CAP = 5
"""No sample count weighs more than this many times the federation's median."""


def capped_counts(
    samples: Mapping[str, int], reporters: Sequence[str], max_weight: float
) -> list[float]:
    """What each reporter's count weighs as. `samples` has the count of every client that joined."""
    cap = COUNT_CAP * median(samples.values())
    counts = [min(samples[name], cap) for name in reporters]
    # Between two clients, there is no majority to protect.
    if len(counts) < 3 or max_weight == 1:
        return counts
    total = sum(counts)
    return [min(count, (total - count) * max_weight / (1 - max_weight)) for count in counts]


def fedavg_weights(
    samples: Mapping[str, int], reporters: Sequence[str], federation: FederationSettings
) -> list[float]:
    if federation.lambda_ is not None:
        return [federation.lambda_] * len(reporters)
    counts = capped_counts(samples, reporters, federation.max_weight)
    total = sum(counts)
    return [count / total for count in counts]


def fedavg(
    model: Tensors, diffs: Iterable[Tensors], weights: Sequence[float], parameters: Set[str]
) -> dict[str, Tensor]:
    """G + sum(w * diff), holding one diff at a time. What is not in `parameters` is a buffer."""
    # Weights above 1 in all would overshoot, and could turn a BatchNorm variance negative.
    buffer_scale = 1 / max(1.0, sum(weights))
    steps: dict[str, Tensor] = {}

    def add(weight: float, diff: Tensors) -> None:
        for name, tensor in model.items():
            if not tensor.is_floating_point():
                steps[name] = torch.maximum(steps.get(name, diff[name]), diff[name])
                continue
            if name not in steps:
                wide = torch.promote_types(tensor.dtype, torch.float32)
                steps[name] = torch.zeros_like(tensor, dtype=wide)
            steps[name].add_(diff[name], alpha=weight * (1 if name in parameters else buffer_scale))

    remaining = iter(diffs)
    for weight in weights:
        add(weight, next(remaining))
    return {name: steps[name].add_(tensor).to(tensor.dtype) for name, tensor in model.items()}
