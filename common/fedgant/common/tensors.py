"""State dicts, their diffs, and their form on the wire and on disk."""

import math
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn

Tensors = Mapping[str, Tensor]


def snapshot(model: nn.Module) -> dict[str, Tensor]:
    """A CPU copy of the state dict. Tied weights become separate, as safetensors requires."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }


def encode(tensors: Tensors) -> bytes:
    return safetensors.torch.save({name: tensor.contiguous() for name, tensor in tensors.items()})


def diff_dtype(tensor: Tensor) -> torch.dtype:
    """Booleans and unsigned integers cannot hold a difference, so whole numbers use int64."""
    return tensor.dtype if tensor.is_floating_point() else torch.int64


def subtract(local: Tensors, base: Tensors) -> dict[str, Tensor]:
    return {
        name: local[name].to(diff_dtype(tensor)) - tensor.to(diff_dtype(tensor))
        for name, tensor in base.items()
    }


def add(base: Tensors, diff: Tensors) -> dict[str, Tensor]:
    return {name: (tensor + diff[name]).to(tensor.dtype) for name, tensor in base.items()}


def first_non_finite(tensors: Tensors) -> str | None:
    return next((name for name in sorted(tensors) if not tensors[name].isfinite().all()), None)


def norm(tensors: Tensors) -> float:
    """The L2 norm of the floating tensors."""
    floating = (tensors[name] for name in sorted(tensors) if tensors[name].is_floating_point())
    return math.hypot(*(float(torch.linalg.vector_norm(t, dtype=torch.float64)) for t in floating))
