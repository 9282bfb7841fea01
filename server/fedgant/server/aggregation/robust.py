"""The coordinate median and trimmed mean, which a minority of diffs cannot drag far.

They are those of Yin, Chen, Ramchandran and Bartlett, "Byzantine-robust distributed learning:
towards optimal statistical rates" (2018).
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from fedgant.common.compression import BLOCK, SCALES, scaled
from fedgant.common.config.settings import FederationSettings
from fedgant.common.tensors import Tensors, diff_dtype

_VALUES_AT_ONCE = 1 << 21
"""From all the diffs together, so memory does not grow with their number."""


def dropped_at_each_end(diffs: int, federation: FederationSettings) -> int:
    """The median is the trimmed mean that keeps only the middle one or two."""
    most = (diffs - 1) // 2
    if federation.aggregator == "median":
        return most
    # As a float, 0.14 * 50 is just above 7.
    return min(math.ceil(Fraction(str(federation.trim)) * diffs), most)


def trimmed_mean(model: Tensors, diffs: Sequence[Path], dropped: int) -> dict[str, Tensor]:
    """G + the mean of each coordinate's middle values. Whole numbers take the lower median."""
    step = max(_VALUES_AT_ONCE // len(diffs) // BLOCK, 1) * BLOCK
    result = {}
    for name, tensor in model.items():
        new = tensor.flatten().clone()
        for start in range(0, len(new), step):
            part = new[start : start + step]
            values = torch.empty(len(part), len(diffs), dtype=diff_dtype(tensor))
            for index, diff in enumerate(diffs):
                values[:, index] = _slice(diff, name, start, start + step)
            part.copy_(_middle(values.sort().values, dropped) + part)
        result[name] = new.view(tensor.shape)
    return result


def _slice(diff: Path, name: str, start: int, stop: int) -> Tensor:
    """The file is mapped, so only this part of it is read."""
    with safe_open(diff, "pt") as file:
        scales = None
        if name + SCALES in set(file.keys()):
            scales = file.get_tensor(name + SCALES)[start // BLOCK : stop // BLOCK]
        return scaled(file.get_tensor(name).flatten()[start:stop], scales)


def _middle(ordered: Tensor, dropped: int) -> Tensor:
    count = ordered.shape[1]
    if not ordered.is_floating_point():
        return ordered[:, (count - 1) // 2]
    return ordered[:, dropped : count - dropped].mean(1, dtype=torch.float64)
