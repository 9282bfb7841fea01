"""The `weights` setting: reading a checkpoint, and fitting it to the run's model."""

import contextlib
import io
import pickle
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedgant.common.config.data import IMAGENET
from fedgant.common.config.loader import by_key
from fedgant.common.config.user_code import OWN_MODELS, is_factory
from fedgant.common.documents.report import read_report
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256
from fedgant.common.models.layers import head_of, is_within
from fedgant.common.tensors.state_dicts import (
    Tensors,
    first_non_finite,
    is_plain,
    load_weights,
    weights_of,
)
from fedgant.common.text import dimensions, listed
from fedgant.server.startup.checkpoints import read_checkpoint
from fedgant.server.startup.weight_names import match_names
from fedgant.server.storage.folders import ResultsFolder

_USUAL_HEADS = re.compile(r"(fc|heads?|classifier)\.")
"""A checkpoint's own head, which a model with a head of another name has no use for."""
_OPTIONAL = re.compile(
    r"(^|\.)(AuxLogits|aux[12]|head_dist|criterion|loss\w*)\.|(total_ops|total_params|n_averaged)$"
)
"""Auxiliary heads, and what losses, profilers and weight averaging leave in a state dict."""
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
    split: tuple[object, object] | None = None
    """An earlier run's `seed` and `evaluation.holdout`, which chose its held-out images."""

    def load_into(self, model: nn.Module, classes: tuple[str, ...]) -> tuple[str, bool]:
        """Loads the weights into a model. Returns where they were, and whether they had its head.

        A head that is for other classes is left as it was.
        """
        own, head = weights_of(model), head_of(model, len(classes))
        matched = match_names(self.tensors, own, self.origin)
        given = {
            name: _for_grey(tensor, own.get(name))
            for name, tensor in matched.tensors.items()
            if name in own or not _is_unused_head(name, matched.added, own)
        }
        in_head = {name for name in {*own, *given} if head and is_within(name, head)}
        if self.classes not in (None, classes):
            outputs = {
                name for name in in_head & own.keys() if own[name].shape[:1] == (len(classes),)
            }
            given = {name: tensor for name, tensor in given.items() if name not in outputs}
        misfits = dict(_misfits(given, own))
        spared = in_head | set(filter(_OPTIONAL.search, misfits))
        if own.keys().isdisjoint(matched.tensors):
            raise InputError(
                f"weights: {self.origin} is for another model: it has names such as "
                f"{min(self.tensors)}, and the model has such as {min(own, default='none')}. Check "
                "`model`."
            )
        if problems := [text for name, text in misfits.items() if name not in spared]:
            raise InputError(
                f"weights: {self.origin} does not fit the model: {listed(problems, 3)}. Only the "
                "head may differ. Check `model` and data.shape."
            )
        fitting = {name: tensor for name, tensor in given.items() if name not in misfits}
        if name := next((n for n, tensor in fitting.items() if not is_plain(tensor)), None):
            raise InputError(
                f"weights: {name} in {self.origin} is sparse, quantised, complex or has no values. "
                "Save the model with ordinary weights."
            )
        if name := first_non_finite(fitting):
            raise InputError(f"weights: {name} in {self.origin} holds NaN or infinity.")
        load_weights(model, fitting, strict=False)
        part = f" (the names that start with {matched.removed!r})" if matched.removed else ""
        return self.origin + part, in_head.isdisjoint(misfits)


def read_starting_weights(weights: str, model: str) -> StartingWeights:
    path = Path(weights).expanduser()
    if path.is_dir():
        return _of_earlier_run(ResultsFolder(path))
    if weights == IMAGENET and not path.exists():
        return _of_torchvision(model)
    tensors, key = read_checkpoint(path)
    found = StartingWeights(f"{path}, under {key!r}" if key else str(path), tensors)
    for published in _published_weights(model) or ():
        if published.url.endswith(f"/{path.name}"):
            return _with_normalisation_of(published, model, found)
    return found


def _of_earlier_run(folder: ResultsFolder) -> StartingWeights:
    if not folder.model.is_file():
        raise InputError(
            f"weights: {folder.path} has no {folder.model.name}. Give the folder of a finished "
            "run, or a file. `fedgant stop` ends a run early."
        )
    origin, tensors = str(folder.path), read_checkpoint(folder.model)[0]
    if not folder.report.exists():
        return StartingWeights(origin, tensors)
    report = read_report(folder.path)
    if report.has_local_layers and file_sha256(folder.model) == report.model_sha256:
        raise InputError(
            f"weights: {folder.path} has only the shared layers of a run with local layers. Give "
            "a site's state folder instead, if all may see that site's layers and start from them."
        )
    images, settings = report.images, dict(by_key(report.settings))
    split = settings.get("seed"), settings.get("evaluation.holdout")
    return StartingWeights(origin, tensors, images.classes, images.mean, images.std, split)


def _published_weights(model: str) -> Any:
    """torchvision's enum of the weights that it publishes for a model, if it is one of its own."""
    if model in OWN_MODELS or is_factory(model):
        return None
    import torchvision

    return torchvision.models.get_model_weights(model)


def _of_torchvision(model: str) -> StartingWeights:
    if not (published := _published_weights(model)):
        raise InputError(
            f"weights: only torchvision's models have `imagenet` weights, and {model} is not one. "
            "Choose a model such as resnet18, or give a file."
        )
    import torchvision

    weights = published.DEFAULT
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            built: nn.Module = torchvision.models.get_model(model, weights=weights, progress=False)
    except (OSError, RuntimeError, EOFError, pickle.PickleError) as error:
        cached = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
        raise FedgantError(
            f"The ImageNet weights of {model} could not be fetched: {error}. Download "
            f"{weights.url} on any machine, save it here as {cached}, and run this again."
        ) from None
    return _with_normalisation_of(weights, model, StartingWeights(IMAGENET, weights_of(built)))


def _with_normalisation_of(published: Any, model: str, weights: StartingWeights) -> StartingWeights:
    if model in _TRAINED_ON_PLUS_MINUS_ONE:
        return replace(weights, mean=(0.5,) * 3, std=(0.5,) * 3)
    transforms = published.transforms()
    return replace(weights, mean=tuple(transforms.mean), std=tuple(transforms.std))


def _is_unused_head(name: str, prefix: str, own: Tensors) -> bool:
    head = _USUAL_HEADS.match(name.removeprefix(prefix))
    return bool(head and not any(other.startswith(prefix + head[0]) for other in own))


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
