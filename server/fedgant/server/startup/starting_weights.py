"""The `weights` setting: reading a checkpoint, and fitting it to the run's model."""

import contextlib
import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fedgant.common.config.catalogue import IMAGENET_MEAN, IMAGENET_STD
from fedgant.common.config.data import IMAGENET
from fedgant.common.config.user_code import is_factory
from fedgant.common.documents.report import read_report
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.models.layers import head_of, is_within
from fedgant.common.tensors.state_dicts import Tensors, first_non_finite, load_weights, weights_of
from fedgant.common.text import dimensions, listed
from fedgant.server.storage.folders import ResultsFolder

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")
_WRAPPER_PREFIXES = ("_orig_mod.", "module.", "model.")
"""From torch.compile, DataParallel and Lightning."""
_AUXILIARY_HEADS = ("AuxLogits.", "aux1.", "aux2.")
_TRAINED_ON_PLUS_MINUS_ONE = ("googlenet", "inception_v3")
"""With weights, torchvision builds a conversion into these. A run's model has none."""


@dataclass(frozen=True)
class StartingWeights:
    """A checkpoint to start a run from."""

    origin: str
    tensors: Tensors
    classes: tuple[str, ...] | None = None
    """What they were trained on, where that is known. Likewise `mean` and `std`."""
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    def load_into(self, model: nn.Module, classes: tuple[str, ...]) -> bool:
        """Loads the weights into a model, and returns whether the head was loaded too.

        A head that is for other classes is left as it was.
        """
        own, head = weights_of(model), head_of(model, len(classes))
        given = {
            name: _for_grey(tensor, own.get(name))
            for name, tensor in _unprefixed(self.tensors, own).items()
            if name in own or not name.startswith(_AUXILIARY_HEADS)
        }
        in_head = {name for name in {*own, *given} if head and is_within(name, head)}
        if self.classes not in (None, classes):
            outputs = {
                name for name in in_head & own.keys() if own[name].shape[:1] == (len(classes),)
            }
            given = {name: tensor for name, tensor in given.items() if name not in outputs}
        misfits = dict(_misfits(given, own))
        if problems := [text for name, text in misfits.items() if name not in in_head]:
            raise InputError(
                f"weights: {self.origin} does not fit the model: {listed(problems, 3)}. Only the "
                "head may differ. Check `model`."
            )
        load_weights(model, {n: t for n, t in given.items() if n not in misfits}, strict=False)
        if name := first_non_finite(weights_of(model)):
            raise InputError(f"weights: {name} in {self.origin} holds NaN or infinity.")
        return not misfits


def read_starting_weights(weights: str, model: str) -> StartingWeights:
    path = Path(weights).expanduser()
    if path.is_dir():
        return _of_earlier_run(ResultsFolder(path))
    if weights == IMAGENET and not path.exists():
        mean, std = IMAGENET_MEAN, IMAGENET_STD
        if model in _TRAINED_ON_PLUS_MINUS_ONE:
            mean = std = (0.5, 0.5, 0.5)
        return StartingWeights(weights, _of_torchvision(model), None, mean, std)
    return StartingWeights(str(path), _read_file(path))


def _of_earlier_run(folder: ResultsFolder) -> StartingWeights:
    if not folder.model.is_file():
        raise InputError(
            f"weights: {folder.path} has no {folder.model.name}. Give the folder of a finished "
            "run, or a file. `fedgant stop` ends a run early."
        )
    origin, tensors = str(folder.path), _read_file(folder.model)
    if not folder.report.exists():
        return StartingWeights(origin, tensors)
    images = read_report(folder.path).images
    return StartingWeights(origin, tensors, images.classes, images.mean, images.std)


def _of_torchvision(model: str) -> Tensors:
    if model == "cnn" or is_factory(model):
        raise InputError(
            f"weights: only torchvision's models have `imagenet` weights, and {model} is not one. "
            "Choose a model such as resnet18, or give a file."
        )
    import torchvision

    weights = torchvision.models.get_model_weights(model).DEFAULT
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            # Some published files have older names, which only the model's builder translates.
            built: nn.Module = torchvision.models.get_model(model, weights=weights, progress=False)
    except (OSError, RuntimeError, EOFError, pickle.PickleError) as error:
        raise FedgantError(
            f"The ImageNet weights of {model} could not be fetched: {error}. Download "
            f"{weights.url}, give that file as `weights`, and set data.mean and data.std to "
            "imagenet."
        ) from None
    return built.state_dict()


def _read_file(path: Path) -> Tensors:
    found: Any
    try:
        is_safetensors = path.suffix == ".safetensors"
        found = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except (SafetensorError, pickle.PickleError, RuntimeError, EOFError, LookupError, ValueError):
        found = None
    if isinstance(found, Mapping):
        wrapped = [found[key] for key in _WRAPPER_KEYS if isinstance(found.get(key), Mapping)]
        state = dict(wrapped[0] if wrapped else found)
        if state and all(isinstance(n, str) and isinstance(t, Tensor) for n, t in state.items()):
            return state
    raise InputError(
        f"weights: {path} is not a state dict. Give a .safetensors file, or one written by "
        "torch.save(model.state_dict(), path)."
    )


def _unprefixed(given: Tensors, own: Tensors) -> Tensors:
    for prefix in _WRAPPER_PREFIXES * 2:
        if not any(name.startswith(prefix) for name in own):
            given = {name.removeprefix(prefix): tensor for name, tensor in given.items()}
    return given


def _for_grey(kernel: Tensor, own: Tensor | None) -> Tensor:
    """Adapts a colour kernel to a model for grey images, by summing its channels.

    The kernel would see a grey image as three equal channels, which gives the same result.
    """
    is_stem = own is not None and own.ndim == kernel.ndim == 4 and own.shape[1] == 1
    return kernel.sum(1, keepdim=True) if is_stem and kernel.shape[1] == 3 else kernel


def _misfits(given: Tensors, own: Tensors) -> Iterator[tuple[str, str]]:
    for name in {**own, **given}:
        if name not in own:
            yield name, f"the model has no {name}"
        elif name not in given:
            # Checkpoints from before PyTorch 0.4.1 lack this counter.
            if not name.endswith("num_batches_tracked"):
                yield name, f"it lacks {name}"
        elif given[name].shape != own[name].shape:
            sizes = dimensions(given[name].shape), dimensions(own[name].shape)
            yield name, "{} is {} and not {}".format(name, *sizes)
