"""A model's parts by name: its head, and the layers that are frozen."""

from collections.abc import Iterator, Sequence, Set
from fnmatch import fnmatchcase

from torch import nn

from fedgant.common.errors import InputError
from fedgant.common.tensors.state_dicts import parameter_names
from fedgant.common.text import listed

_BACKBONE = "backbone"


def is_within(tensor: str, layer: str) -> bool:
    """Whether a tensor's name lies within `layer`, which may be a pattern."""
    return fnmatchcase(tensor, layer) or fnmatchcase(tensor, f"{layer}.*")


def head_of(model: nn.Module, classes: int) -> str | None:
    """Finds the name of a model's head.

    That is the last layer with an output for each class, or the short `Sequential` that ends with
    it.
    """
    layers = [
        name.rpartition(".")[0]
        for name, weight in model.named_parameters()
        if weight.ndim > 1 and len(weight) == classes
    ]
    if not layers:
        return None
    parent = layers[-1].rpartition(".")[0]
    block = model.get_submodule(parent)
    is_short = 2 * len(block.state_dict()) < len(model.state_dict())
    return parent if isinstance(block, nn.Sequential) and is_short else layers[-1]


def frozen_tensors(model: nn.Module, layers: Sequence[str], classes: int) -> frozenset[str]:
    """Names the tensors to freeze: those within `layers`, and any that the model itself froze."""
    candidates = parameter_names(model) | {name for name, _ in _running_statistics(model)}
    named = {name for layer in layers for name in _within(layer, candidates, model, classes)}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    # A tied weight is frozen under each of its names.
    still = {id(p) for name, p in parameters.items() if name in named or not p.requires_grad}
    return frozenset(named | {name for name, p in parameters.items() if id(p) in still})


def freeze(model: nn.Module, frozen: Set[str]) -> None:
    for name, parameter in model.named_parameters():
        if name in frozen:
            parameter.requires_grad_(False)
    for layer in {layer for name, layer in _running_statistics(model) if name in frozen}:
        layer.register_forward_pre_hook(_keep_statistics)


def _keep_statistics(layer: nn.Module, _: object) -> None:
    layer.eval()


def _running_statistics(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for prefix, layer in model.named_modules(remove_duplicate=False):
        if getattr(layer, "track_running_stats", False):
            yield from ((name, layer) for name, _ in layer.named_buffers(prefix, recurse=False))


def _within(layer: str, tensors: Set[str], model: nn.Module, classes: int) -> Set[str]:
    if found := {name for name in tensors if is_within(name, layer)}:
        return found
    if layer.lower() == _BACKBONE and (head := head_of(model, classes)):
        return {name for name in tensors if not is_within(name, head)}
    layers = dict.fromkeys(name.partition(".")[0] for name, _ in model.named_parameters())
    raise InputError(
        f"training.freeze: the model has no layer {layer!r} with weights. Its layers are "
        f"{listed(layers, most=30)}. Name a part of one with a dot, as in its state dict."
    )
