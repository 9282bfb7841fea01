"""A weighted diff as whole numbers, which masks can hide, and the mean that their sum gives.

The weights of a roster add up to 1, so a sum has the range of one diff.
"""

import hashlib
from collections.abc import Iterable, Sequence, Set
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor

from fedgant.common.masking.streams import Mask, apply_masks
from fedgant.common.tensors.layout import UnusableError
from fedgant.common.tensors.state_dicts import OnDemand, Tensors, form_of


@dataclass(frozen=True)
class _Format:
    stored: torch.dtype
    computed: torch.dtype
    scale: int
    limit: float


_NARROW = _Format(torch.int32, torch.float32, 1 << 24, 100)
"""For parameters."""
_WIDE = _Format(torch.int64, torch.float64, 1 << 30, 8e9)
"""For the rest, which is little and can be large, as a BatchNorm variance can."""

_FIGURES, _BATCHES = "/figures", "/batches"
_COUNTER = "num_batches_tracked"
_MOST_BATCHES = 1 << 16
_VALUES_AT_ONCE = 1 << 15
"""So few stay in the processor's cache between being scaled and being rounded."""


@dataclass(frozen=True)
class Figures:
    """A client's last loss and its accuracy, or their means. None for one that is not sent."""

    loss: float | None = None
    accuracy: float | None = None


class FixedPoint:
    """The form of one run's masked diffs.

    Beside a tensor for each of the diff's, there are the figures and, with BatchNorm, a row of
    slots. FedAvg takes the highest of the clients' counts of batches. So each fills as many slots
    with random numbers as it had batches, and the sum shows the highest count and no other.
    """

    def __init__(self, diff: Tensors, parameters: Set[str]) -> None:
        self._diff = form_of(diff)
        self._formats = {
            name: _NARROW if name in parameters and tensor.is_floating_point() else _WIDE
            for name, tensor in self._diff.items()
        }
        self._counters = [name for name in self._diff if name.endswith(_COUNTER)]
        form = {
            n: torch.empty_like(self._diff[n], dtype=f.stored) for n, f in self._formats.items()
        }
        form[_FIGURES] = torch.empty(len(_row_of(Figures(), 0)), dtype=_WIDE.stored, device="meta")
        if self._counters:
            form[_BATCHES] = torch.empty(_MOST_BATCHES, dtype=torch.int32, device="meta")
        self.form: Tensors = form

    def problem_with(self, diff: Tensors, figures: Figures) -> str | None:
        """Names a value that does not fit. Cutting it back would change the model unnoticed."""
        for name, kind in self._formats.items():
            if diff[name].numel():
                low, high = map(float, diff[name].aminmax())
                if not -kind.limit <= low <= high <= kind.limit:
                    return f"{name} has changed by over {kind.limit:g}, or is not finite"
        if not abs(figures.loss or 0) <= _WIDE.limit:
            return f"the loss is {figures.loss:g}"
        return None

    def masked(
        self, diff: Tensors, figures: Figures, weight: float, masks: Sequence[Mask], filler: Mask
    ) -> Tensors:
        """Each tensor is made when it is asked for. `filler` is a stream that nobody else has."""
        batches = max((int(diff[name].max()) for name in self._counters), default=0)

        def make(name: str) -> Tensor:
            if name == _BATCHES:
                values = torch.zeros(_MOST_BATCHES, dtype=torch.int32)
                apply_masks(values[: max(batches, 0)].numpy(), 0, [filler])
            elif name == _FIGURES:
                row = torch.tensor(_row_of(figures, batches), dtype=_WIDE.computed)
                values = _whole(row, weight, _WIDE)
            else:
                values = _whole(diff[name], weight, self._formats[name])
            apply_masks(values.view(-1).numpy(), _stream_of(name), masks)
            return values

        return OnDemand(self.form, make)

    def mean(
        self, uploads: Iterable[Tensors], weight: float, masks: Sequence[Mask]
    ) -> tuple[dict[str, Tensor], Figures]:
        """The weighted mean of the diffs. `masks` cancel those that are left in their sum.

        `weight` is the part of the roster's weight that the uploads have together.
        """
        sums = {name: torch.zeros(t.shape, dtype=t.dtype) for name, t in self.form.items()}
        for upload in uploads:
            for name, total in sums.items():
                np.add(total.numpy(), upload[name].numpy(), out=total.numpy())
        for name, total in sums.items():
            apply_masks(total.view(-1).numpy(), _stream_of(name), masks)
        zero, batches, *pairs = _real(sums.pop(_FIGURES), weight, _WIDE).tolist()
        if zero:
            raise UnusableError("the masks do not cancel, so a client has masked wrongly")
        mean = {name: _real(sums.pop(name), weight, kind) for name, kind in self._formats.items()}
        if self._counters and batches:
            most = max(int(sums[_BATCHES].count_nonzero()), batches)
            for name in self._counters:
                mean[name] *= most / batches
        for name, tensor in self._diff.items():
            if tensor.is_floating_point():
                mean[name] = mean[name].to(torch.promote_types(tensor.dtype, torch.float32))
            else:
                mean[name] = mean[name].round().to(torch.int64)
        totals, weights = pairs[::2], pairs[1::2]
        return mean, Figures(*(t / w if w else None for t, w in zip(totals, weights, strict=True)))


def _stream_of(name: str) -> int:
    """By name and not by place, so that no change of the form gives one stream to two tensors."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")


def _row_of(figures: Figures, batches: int) -> list[float]:
    """A zero, which shows whether the masks cancel, and each figure with a 1 if it is given."""
    pairs = ((figure or 0, figure is not None) for figure in astuple(figures))
    return [0, batches, *(value for pair in pairs for value in pair)]


def _whole(tensor: Tensor, weight: float, kind: _Format) -> Tensor:
    whole = torch.empty(tensor.shape, dtype=kind.stored)
    source, target = tensor.to(kind.computed).flatten().numpy(), whole.view(-1).numpy()
    for start in range(0, len(source), _VALUES_AT_ONCE):
        piece = slice(start, start + _VALUES_AT_ONCE)
        np.rint(source[piece] * (weight * kind.scale), out=target[piece], casting="unsafe")
    return whole


def _real(total: Tensor, weight: float, kind: _Format) -> Tensor:
    return total.to(kind.computed).div_(weight * kind.scale)
