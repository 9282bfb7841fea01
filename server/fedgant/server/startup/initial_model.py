"""The coordinator's copy of the model: at a run's start, or rebuilt for a finished one."""

from pathlib import Path

import torch

from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import ModelSource, is_factory, model_name
from fedgant.common.errors import InputError, is_out_of_memory
from fedgant.common.limits import MAX_MODEL_BYTES
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import weights_of
from fedgant.common.text import dimensions
from fedgant.server.startup.starting_weights import StartingWeights

_logger = logs.get_logger(__name__)

_PRETRAINED = (
    "Warning: pretrained weights can make every audition good, and so even out the shares. Read "
    "the report's notes before paying by them."
)


def build_initial_model(
    source: ModelSource, images: ImageSpec, seed: int, device: torch.device
) -> Classifier:
    model, name = build_model(source, images, seed, device), model_name(source)
    if (size := sum(tensor.nbytes for tensor in weights_of(model).values())) > MAX_MODEL_BYTES:
        raise InputError(
            f"The model {name} has {size / (1 << 30):,.1f} GiB of weights, and the limit is "
            f"{MAX_MODEL_BYTES >> 30} GiB. Choose a smaller model."
        )
    classifier = Classifier(model, images, device)
    _try_out(classifier, name)
    return classifier


def start_from(weights: StartingWeights, classifier: Classifier, settings: Settings) -> None:
    has_head = weights.load_into(classifier.model, classifier.images.classes)
    _logger.info(
        f"Starting from the weights of {weights.origin}{'' if has_head else ', with a new head'}"
    )
    if settings.scoring.enabled and has_head:
        _logger.warning(
            "Warning: these weights include a head for the run's classes. If they already know "
            "the task, every audition will look alike, whatever its client's data, and the shares "
            "will say little. For scores to pay by, start from weights of another task."
        )
    elif settings.scoring.enabled:
        _logger.warning(_PRETRAINED)


def freeze_layers(classifier: Classifier, settings: Settings) -> frozenset[str]:
    model = classifier.model
    frozen = frozen_tensors(model, settings.training.freeze, len(classifier.images.classes))
    freeze(model, frozen)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if not trained:
        advice = " Freeze fewer layers." if frozen else ""
        raise InputError(f"The model {settings.model} has no parameters to train.{advice}")
    if frozen:
        total = sum(weight.numel() for weight in model.parameters())
        _logger.info(
            f"{trained:,} of the model's {total:,} parameters are trained. The rest are frozen"
        )
    if frozen and not settings.weights:
        if not is_factory(settings.model):
            _logger.warning(
                "Warning: with no `weights`, the frozen layers keep their random values."
            )
        elif settings.scoring.enabled:
            _logger.warning(_PRETRAINED)
    return frozen


def rebuild_model(name: str, images: ImageSpec, weights: Path, device: torch.device) -> Classifier:
    """A finished run's model, to load stored weights into."""
    classifier = build_initial_model(name, images, 0, device)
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
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"The model {name} cannot take {dimensions(images.shape)} images "
            f"({type(error).__name__}: {error}). Choose another model or data.shape."
        ) from error
    if logits.shape != (2, len(images.classes)):
        raise InputError(
            f"The model {name} gives {dimensions(logits.shape[1:])} outputs for an image, but the "
            f"run has {len(images.classes)} classes. Let its function take num_classes."
        )
