"""The coordinator's copy of the model: at a run's start, or rebuilt for a finished one."""

import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from fedgant.common.inference import Classifier
from fedgant.common.layout import Layout, UnusableError
from fedgant.common.limits import MAX_MODEL_BYTES
from fedgant.common.models import build_model
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors import first_non_finite
from fedgant.common.wording import dimensions


def build_initial_model(settings: Settings, images: ImageSpec, device: torch.device) -> Classifier:
    model = build_model(settings.model, images, settings.seed)
    if (size := sum(tensor.nbytes for tensor in model.state_dict().values())) > MAX_MODEL_BYTES:
        raise InputError(
            f"The model {settings.model} has {size / (1 << 30):,.1f} GiB of weights, and the limit "
            f"is {MAX_MODEL_BYTES >> 30} GiB. Choose a smaller model."
        )
    classifier = Classifier(model, images, device)
    _try_out(classifier, settings.model)
    if settings.weights:
        _load_weights(classifier.model, Path(settings.weights).expanduser())
    return classifier


def rebuild_model(name: str, images: ImageSpec, weights: Path, device: torch.device) -> Classifier:
    """A finished run's model, to load stored weights into."""
    classifier = Classifier(build_model(name, images, seed=0), images, device)
    _try_out(classifier, name)
    try:
        Layout.of_model(classifier.model).read(weights)
    except UnusableError as problem:
        raise InputError(f"The model {name} does not fit {weights}: {problem}.") from None
    return classifier


def _try_out(classifier: Classifier, name: str) -> None:
    images = classifier.images
    try:
        logits = classifier.predict(torch.zeros(2, *images.shape, dtype=torch.uint8))
    except Exception as error:
        raise InputError(
            f"The model {name} cannot take {dimensions(images.shape)} images "
            f"({type(error).__name__}: {error}). Choose another model or data.shape."
        ) from None
    if logits.shape != (2, len(images.classes)):
        raise InputError(
            f"The model {name} gives {dimensions(logits.shape[1:])} outputs for an image, but the "
            f"run has {len(images.classes)} classes. Let its function take num_classes."
        )
    if not any(parameter.requires_grad for parameter in classifier.parameters()):
        raise InputError(f"The model {name} has no parameters to train.")


def _load_weights(model: nn.Module, path: Path) -> None:
    try:
        is_safetensors = path.suffix == ".safetensors"
        loaded = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        weights = {name.removeprefix("_orig_mod."): tensor for name, tensor in loaded.items()}
    except (SafetensorError, pickle.PickleError, RuntimeError, EOFError, AttributeError, KeyError):
        raise InputError(
            f"weights: {path} is not a state dict. Give a .safetensors file, or one written by "
            "torch.save(model.state_dict(), path)."
        ) from None
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        details = " ".join(str(error).partition("\n")[2].split())
        raise InputError(f"weights: {path} does not fit the model. {details:.400}") from None
    if name := first_non_finite(model.state_dict()):
        raise InputError(f"weights: {name} in {path} holds NaN or infinity.")
