"""The coordinator's copy of the model: at a run's start, or rebuilt for a finished one."""

from pathlib import Path

import torch

from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import ModelSource, is_factory, model_name
from fedgant.common.errors import InputError
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors
from fedgant.common.models.spectral_norm import fit_vectors
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.server.startup.model_checks import check_fit, check_state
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
    check_state(model, name)
    classifier = Classifier(model, images, device)
    fit_vectors(model)
    check_fit(classifier, name)
    return classifier


def start_from(weights: StartingWeights, classifier: Classifier, settings: Settings) -> None:
    origin, has_head = weights.load_into(classifier.model, classifier.images.classes)
    _logger.info(f"Starting from the weights of {origin}{'' if has_head else ', with a new head'}")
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
