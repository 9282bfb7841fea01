"""The coordinator's copy of the model: at a run's start, or rebuilt for a finished one."""

from collections.abc import Set
from itertools import cycle
from pathlib import Path
from statistics import fmean

import torch

from fedgant.common import logs
from fedgant.common.config.settings import Settings
from fedgant.common.config.user_code import ModelSource, is_factory, model_name
from fedgant.common.errors import InputError
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors, head_of, local_tensors
from fedgant.common.models.spectral_norm import fit_vectors
from fedgant.common.plan import ImageSpec
from fedgant.common.privacy.gradients import check_single_images, statistics_to_freeze
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.text import listed
from fedgant.server.startup.model_checks import check_fit, check_state
from fedgant.server.startup.starting_weights import StartingWeights

_logger = logs.get_logger(__name__)

_SAME_NORMALISATION = 0.01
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


def has_random_head(source: ModelSource, classifier: Classifier, seed: int) -> bool:
    """Whether another seed gives the model, as it is built, another head."""
    if isinstance(source, str) and not is_factory(source):
        return True
    if not (head := head_of(classifier.model, len(classifier.images.classes))):
        return False
    other = build_model(source, classifier.images, seed + 1, classifier.device)
    own, others = (m.get_submodule(head).parameters() for m in (classifier.model, other))
    return not all(a.cpu().equal(b.cpu()) for a, b in zip(own, others, strict=True))


def start_from(weights: StartingWeights, classifier: Classifier, settings: Settings) -> bool:
    """Loads the weights, and returns whether they have a head for the run's classes."""
    origin, has_head = weights.load_into(classifier.model, classifier.images.classes)
    _logger.info(f"Starting from the weights of {origin}{'' if has_head else ', with a new head'}")
    holdout = settings.evaluation.holdout
    if holdout and has_head and weights.split not in (None, (settings.seed, holdout)):
        _logger.warning(
            f"Warning: {origin} had another seed or evaluation.holdout, so it may have trained on "
            "the images that this run holds out, which would make their figures too good. If it "
            "had the same sites, start afresh, or give each new images with --validation."
        )
    if settings.scoring.retrains:
        if has_head:
            _logger.warning(
                "Warning: these weights include a head for the run's classes, so the shares pay "
                "only for what each client adds to them. If they were trained on images that a "
                "client still holds, they look too good on those, and less seems to be added."
            )
    elif settings.scoring.enabled and has_head:
        _logger.warning(
            "Warning: these weights include a head for the run's classes. If they already know "
            "the task, every audition will look alike, whatever its client's data, and the shares "
            "will say little. For scores to pay by, start from weights of another task."
        )
    elif settings.scoring.enabled:
        _logger.warning(_PRETRAINED)
    return has_head


def warn_of_normalisation(
    classifier: Classifier, weights: StartingWeights | None, settings: Settings
) -> None:
    """Warns if pretrained weights may get other values than those that they were trained on."""
    images = classifier.images
    # timm's models carry this, whether or not they were built with their weights.
    known = vars(weights) if weights else getattr(classifier.model, "pretrained_cfg", {})
    for key in ("mean", "std"):
        if not (isinstance(known, dict) and (trained := known.get(key))):
            continue
        trained = [fmean(trained)] if images.shape[0] == 1 else trained
        pairs = zip(trained, cycle(getattr(images, key)))
        if any(abs(theirs - ours) > _SAME_NORMALISATION for theirs, ours in pairs):
            _logger.warning(
                f"Warning: the {'starting' if weights else 'published'} weights of "
                f"{settings.model} were trained with a data.{key} of "
                f"{[round(value, 3) for value in trained]}, and this run has another. Set it to "
                "that, unless you mean it to differ."
            )
    is_unset = settings.data.mean is settings.data.std is None
    if weights and not weights.mean and is_unset and (images.mean, images.std) == ((0,), (1,)):
        _logger.warning(
            "Warning: the starting weights do not say how their images were normalised, so pixels "
            "go from 0 to 1. If theirs did not, set data.mean and data.std, often to imagenet."
        )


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
        elif settings.scoring.enabled and not settings.scoring.retrains:
            _logger.warning(_PRETRAINED)
    return frozen


def prepare_for_privacy(
    classifier: Classifier, settings: Settings, frozen: frozenset[str]
) -> frozenset[str]:
    """Gives all the tensors that are then frozen."""
    if statistics := statistics_to_freeze(classifier.model, frozen):
        freeze(classifier.model, statistics)
        _logger.info("This run is private, so BatchNorm keeps the starting weights' statistics.")
    check_single_images(classifier, settings.model)
    return frozen | statistics


def find_local_layers(
    classifier: Classifier, settings: Settings, frozen: Set[str]
) -> frozenset[str]:
    model, classes = classifier.model, len(classifier.images.classes)
    if local := local_tensors(model, settings.training.local_layers, classes, frozen):
        layers = dict.fromkeys(n.rpartition(".")[0] or n for n in model.state_dict() if n in local)
        _logger.info(
            f"Each site keeps its own {listed(layers)}, and so has a model of its own. The "
            "coordinator has no whole model to test, so only held-out images can give figures."
        )
    return local


def rebuild_model(
    source: ModelSource, images: ImageSpec, weights: Path, device: torch.device
) -> Classifier:
    """A finished run's model, to load stored weights into."""
    classifier = build_initial_model(source, images, 0, device)
    try:
        Layout.of_model(classifier.model).read(weights)
    except UnusableError as problem:
        name = model_name(source)
        raise InputError(f"The model {name} does not fit {weights}: {problem}.") from None
    return classifier
