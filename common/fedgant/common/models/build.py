"""Building the model that a run names."""

import copy
import inspect
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedgant.common.config.user_code import (
    ModelSource,
    check_model_name,
    is_factory,
    load_function,
    model_name,
)
from fedgant.common.errors import InputError, is_out_of_memory
from fedgant.common.models.devices import CPU, seed_generators, using
from fedgant.common.plan import ImageSpec
from fedgant.common.seeds import derive_seed
from fedgant.common.text import dimensions

_BATCH_NORM_MOMENTUM = 0.1
"""PyTorch's default. Some of torchvision's models have as little as 0.0003, which suits ImageNet.
Their statistics then lag the weights by thousands of steps, and until then they can only guess."""


def build_model(
    source: ModelSource, images: ImageSpec, seed: int, device: torch.device = CPU
) -> nn.Module:
    """Builds the model. Whatever a user's own code puts on a GPU goes to `device`."""
    seed_generators(derive_seed(seed, "initial model"), device)
    if not isinstance(source, str) or is_factory(source):
        with using(device):
            return _from_own_code(source, images)
    own = {"cnn": _cnn, "group-norm-cnn": _group_norm_cnn}.get(source)
    return own(images) if own else _from_torchvision(source, images)


def _cnn(images: ImageSpec) -> nn.Module:
    """Builds the small built-in network.

    It halves the image at least twice, and until no side is above 8, and then classifies it.
    """
    channels, *sides = images.shape
    layers: list[nn.Module] = []
    for stage in range(max(2, math.ceil(math.log2(max(sides) / 8)))):
        width = min(16 << stage, 128)
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.ReLU()]
        channels, sides = width, [math.ceil(side / 2) for side in sides]
    hidden = max(64, 2 * len(images.classes))
    layers += [nn.Flatten(), nn.Linear(channels * math.prod(sides), hidden), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(hidden, len(images.classes)))
    # On a CPU, pooling is several times faster in this layout.
    return model.to(memory_format=torch.channels_last)


def _group_norm_cnn(images: ImageSpec) -> nn.Module:
    """Builds the built-in network for private runs.

    Each weight gets noise, so it has few. Its normalisations keep all images' gradients of about
    one length, so that clipping treats them alike.
    """
    channels, *sides = images.shape
    layers: list[nn.Module] = []
    for stage in range(max(2, math.ceil(math.log2(max(sides) / 8)))):
        width, kernel = min(16 << stage, 64), 4 if stage and min(sides) > 1 else 5
        layers += [nn.Conv2d(channels, width, kernel, stride=2, padding=(kernel - 1) // 2)]
        layers += [nn.GroupNorm(4, width, affine=False), nn.ReLU()]
        channels, sides = width, [(side + kernel % 2) // 2 for side in sides]
    features = channels * math.prod(math.ceil(side / 2) for side in sides)
    layers += [nn.AvgPool2d(2, ceil_mode=True), nn.Flatten()]
    layers += [nn.GroupNorm(1, features, affine=False)]
    return nn.Sequential(*layers, nn.Linear(features, len(images.classes)))


def _from_torchvision(name: str, images: ImageSpec) -> nn.Module:
    import torchvision

    try:
        name = check_model_name(name)
    except ValueError as error:
        raise InputError(f"The installed torchvision is too old for this run: {error}") from None
    arguments = {"num_classes": len(images.classes), **_torchvision_arguments(name, images)}
    try:
        model: nn.Module = torchvision.models.get_model(name, **arguments)
    except AssertionError as error:
        raise InputError(
            f"The model {name} cannot take {dimensions(images.shape)} images ({error}). Choose "
            "another model or data.shape."
        ) from None
    stem = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    if stem.in_channels != images.shape[0]:
        stem.in_channels = images.shape[0]
        stem.weight = nn.Parameter(stem.weight.detach()[:, : stem.in_channels].clone())
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.momentum:
            layer.momentum = max(layer.momentum, _BATCH_NORM_MOMENTUM)
    return model


def _torchvision_arguments(name: str, images: ImageSpec) -> dict[str, object]:
    if name in ("googlenet", "inception_v3"):
        # Auxiliary heads make the output a tuple, and only in training.
        return {"aux_logits": False, "init_weights": True}
    return {"image_size": images.shape[1]} if name.startswith("vit_") else {}


def _from_own_code(source: ModelSource, images: ImageSpec) -> nn.Module:
    offered = {"num_classes": len(images.classes), "in_channels": images.shape[0]}
    name, model = model_name(source), object()
    try:
        if isinstance(source, nn.Module):
            model = _copy_of(source)
        else:
            factory = load_function(source) if isinstance(source, str) else source
            takes = set(inspect.signature(factory).parameters)
            # Its builders take this among their **kwargs.
            if str(getattr(factory, "__module__", "")).startswith("torchvision."):
                takes.add("num_classes")
            model = factory(**{key: value for key, value in offered.items() if key in takes})
        if isinstance(model, nn.Module) and any(map(is_lazy, model.parameters())):
            model.eval()(torch.zeros(2, *images.shape))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        place = f", in a module found from {Path.cwd()}" if isinstance(source, str) else ""
        raise InputError(
            f"Cannot build the model {name}: {type(error).__name__}: {error}. It should be a "
            f"function that returns a torch.nn.Module{place}."
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    # torch.compile wraps the model, and would put its prefix on every key.
    unwrapped: nn.Module = getattr(model, "_orig_mod", model)
    return unwrapped


def _copy_of(model: nn.Module) -> nn.Module:
    """Copies a model, so that the user's own is not trained."""
    # deepcopy refuses a computed tensor, such as the `weight` that weight norm keeps.
    attributes = (value for layer in model.modules() for value in vars(layer).values())
    computed = [value for value in attributes if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})
