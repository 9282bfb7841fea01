"""Trying a model before a run starts: what it holds, what it takes and what it gives."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedgant.common import logs
from fedgant.common.errors import InputError, is_out_of_memory
from fedgant.common.limits import MAX_MODEL_BYTES
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.outputs import ROUNDING_IN_16_BITS, are_probabilities, scores_in
from fedgant.common.plan import OutputKind
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.tensors.state_dicts import first_non_finite, is_plain, weights_of
from fedgant.common.text import counted, dimensions, listed

_logger = logs.get_logger(__name__)

_BOUNDED = re.compile(r"(Sigmoid|Hardsigmoid|Tanh|Relu|Softmax)Backward")
_RESHAPING = re.compile(r"(View|UnsafeView|Squeeze|ToCopy)Backward")
_SLOW_MOMENTUM = 0.02
_ROUNDING = 1e-4


def check_state(model: nn.Module, name: str) -> None:
    """Refuses a model whose state dict cannot be stored and averaged."""
    for key, entry in model.state_dict().items():
        if not (is_plain(entry) if isinstance(entry, Tensor) else not _holds_tensors(entry)):
            raise InputError(
                f"The model {name} has {key} in its state dict, which cannot be averaged. Keep its "
                "values in ordinary parameters or buffers: not inside another object, and not "
                "sparse, quantised, complex or on the meta device."
            )
    if (size := sum(tensor.nbytes for tensor in weights_of(model).values())) > MAX_MODEL_BYTES:
        raise InputError(
            f"The model {name} has {size / (1 << 30):,.1f} GiB of weights, and the limit is "
            f"{MAX_MODEL_BYTES >> 30} GiB. Choose a smaller model."
        )


def _holds_tensors(entry: object) -> bool:
    parts = list(entry.values()) if isinstance(entry, Mapping) else entry
    if isinstance(parts, list | tuple):
        return any(map(_holds_tensors, parts))
    return isinstance(entry, Tensor)


def check_fit(classifier: Classifier, name: str) -> None:
    """Refuses a model that does not take the run's images, or lacks an output for each class."""
    images, as_built = classifier.images, Layout.of_model(classifier.model)
    try:
        logits = classifier.predict(torch.zeros(2, *images.shape, dtype=torch.uint8))
    # The user's own model runs here, and may raise anything.
    except Exception as error:
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, TypeError | AttributeError | NameError | NotImplementedError):
            raise InputError(
                f"The model {name} fails when it is called ({cause}). Its forward method must "
                "take a batch of images alone, and return their logits."
            ) from error
        raise InputError(
            f"The model {name} cannot take {dimensions(images.shape)} images ({cause}). Choose "
            "another model or data.shape."
        ) from error
    try:
        as_built.check(weights_of(classifier.model))
    except UnusableError as problem:
        raise InputError(
            f"The state dict of the model {name} changes form when it is first called: {problem}. "
            "A client's new copy would not fit it. Let its function call it once, on any images."
        ) from None
    if logits.shape != (2, len(images.classes)):
        raise _wrong_outputs(logits, len(images.classes), name)


def _wrong_outputs(logits: Tensor, classes: int, name: str) -> InputError:
    # A single output for each of two images may have been read as two for one.
    if logits.numel() == 2:
        given, advice = "1 output", "It needs a logit for each class, even if there are only two."
    elif logits.ndim == 2:
        given, advice = counted(logits.shape[1], "output"), "Let its function take num_classes."
    else:
        given = f"{dimensions(logits.shape[1:])} outputs"
        advice = "End it with pooling and a layer that gives a logit for each class."
    return InputError(
        f"The model {name} gives {given} for an image, but the run has {classes} classes. {advice}"
    )


def review_own_model(classifier: Classifier, name: str) -> OutputKind:
    """Says what in a user's model would spoil a run unnoticed, and finds what its output is."""
    model = classifier.model
    weights = weights_of(model)
    if key := first_non_finite(weights):
        raise InputError(
            f"The model {name} has NaN or infinity in {key}, which cannot be averaged. If that is "
            "a constant, such as a mask, register the buffer with persistent=False."
        )
    if others := [key for key in model.state_dict() if key not in weights]:
        _logger.info(
            f"Only tensors are shared and saved, so each copy of the model keeps its own "
            f"{listed(others, 3)}."
        )
    _warn_of_slow_statistics(model)
    images = classifier.images
    noise = torch.randint(256, (2, *images.shape), generator=torch.Generator().manual_seed(0))
    _warn_of_random_answers(classifier, noise)
    return _kind_of_output(classifier, noise, name)


def _warn_of_slow_statistics(model: nn.Module) -> None:
    norms = (layer for layer in model.modules() if isinstance(layer, _BatchNorm))
    momenta = [layer.momentum for layer in norms if layer.momentum and _is_trained(layer)]
    if (momentum := min(momenta, default=1)) < _SLOW_MOMENTUM:
        _logger.warning(
            f"Warning: the model has BatchNorm layers with a momentum of {momentum:.2g}. Their "
            "statistics lag the weights by hundreds of steps or more, so its accuracy and the "
            "shares can be near chance while the loss falls. Set their momentum to 0.1."
        )


def _is_trained(layer: nn.Module) -> bool:
    return all(weight.requires_grad for weight in layer.parameters())


def _warn_of_random_answers(classifier: Classifier, x: Tensor) -> None:
    first, second = classifier.predict(x), classifier.predict(x)
    if (first - second).abs().max() > _ROUNDING * first.abs().max():
        _logger.warning(
            "Warning: the model gives other answers each time for the same images, so its scores "
            "will not verify. If it calls functional.dropout, pass training=self.training."
        )


def _kind_of_output(classifier: Classifier, x: Tensor, name: str) -> OutputKind:
    scores = scores_in(classifier.eval().output_for(x), len(classifier.images.classes))
    step = scores.grad_fn
    while step and _RESHAPING.match(step.name()):
        step = step.next_functions[0][0]
    last = step.name() if step else ""
    rounding = ROUNDING_IN_16_BITS if scores.element_size() < 4 else _ROUNDING
    is_softmax = bool(are_probabilities(scores, rounding))
    if classifier.images.is_multi_label:
        if last.startswith("SigmoidBackward"):
            _logger.info("The model ends in a sigmoid, so its log odds serve as logits.")
            return "probabilities"
        if is_softmax or last.startswith("LogSoftmaxBackward"):
            raise InputError(
                f"The model {name} ends in softmax, which shares one answer among the classes, but "
                "in a multi-label run an image may have several, or none. Remove that last step."
            )
    elif is_softmax:
        _logger.info(
            "The model ends in softmax, so the logarithms of its probabilities serve as logits."
        )
        return "probabilities"
    if ending := _BOUNDED.match(last):
        _logger.warning(
            f"Warning: the model ends in {ending[1]}, but its outputs are taken as logits. That "
            "slows training and distorts the scores. Remove that last step."
        )
    return "logits"
