"""Keeping spectral norm's vectors true to the weights.

Spectral norm (Miyato et al., 2018) divides a weight by its largest singular value, which it reads
off two unit vectors that it keeps as buffers. An average of the clients' vectors is shorter, and
does not belong to the average of their weights. The value then comes out too small, and the
model's outputs far too large.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from fedgant.common.tensors.state_dicts import Tensors, load_weights

_POWER_ITERATIONS = 30


def with_fitted_vectors(model: nn.Module, weights: Tensors) -> Tensors:
    """Finds anew the vectors in `weights`, if any, for which it loads them into `model`."""
    if not (held := {id(vector) for vectors, _ in _normalisers(model) for vector in vectors}):
        return weights
    load_weights(model, weights)
    fit_vectors(model)
    buffers = model.named_buffers(remove_duplicate=False)
    return {**weights, **{name: b.to("cpu", copy=True) for name, b in buffers if id(b) in held}}


@torch.no_grad()
def fit_vectors(model: nn.Module) -> None:
    for _, iterate in _normalisers(model):
        for _ in range(_POWER_ITERATIONS):
            iterate()


def _normalisers(model: nn.Module) -> Iterator[tuple[list[Tensor], Callable[[], object]]]:
    """The vectors and the power iteration of each spectral norm, in both of PyTorch's forms."""
    for layer in model.modules():
        if isinstance(layer, ParametrizationList):
            for part in layer:
                if isinstance(part, _SpectralNorm):
                    yield [*part.buffers()], partial(_compute_in_training, layer)
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                vectors = [layer.get_buffer(hook.name + suffix) for suffix in ("_u", "_v")]
                yield vectors, partial(hook.compute_weight, layer, do_power_iteration=True)


def _compute_in_training(weight: ParametrizationList) -> None:
    weight.train()()
