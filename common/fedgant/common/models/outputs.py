"""Reading logits from what a model returns, which many libraries wrap in something else."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import dimensions, listed

ROUNDING_IN_16_BITS = 0.03
_LEAST_PROBABILITY = 1e-30
_SIGMOID_MARGIN = 1e-7
"""A float32 cannot come much closer to 1."""


def read_logits(output: object, images: ImageSpec, row_by_row: bool = False) -> Tensor:
    """The float32 logits in a model's output. Their shape is not checked.

    Some models take the softmax or sigmoid only in evaluation, and in training a whole batch tells
    that best. A test goes `row_by_row`, so that no image can change how another is read.
    """
    scores = scores_in(output, len(images.classes)).float()
    if images.output == "logits":
        return scores
    if images.is_multi_label:
        are_logits = ((scores < 0) | (scores > 1)).any(1, keepdim=True)
        converted = scores.logit(_SIGMOID_MARGIN)
    else:
        are_logits = _are_not_probabilities(scores, ROUNDING_IN_16_BITS)[:, None]
        converted = scores.clamp_min(_LEAST_PROBABILITY).log()
    # An `if` would wait for the GPU.
    return torch.where(are_logits if row_by_row else are_logits.any(), scores, converted)


def are_probabilities(scores: Tensor, tolerance: float) -> Tensor:
    """Whether no score is negative and each row adds up to 1. A row of NaN does not count."""
    return ~_are_not_probabilities(scores, tolerance).any()


def _are_not_probabilities(scores: Tensor, tolerance: float) -> Tensor:
    return (scores < 0).any(1) | ((scores.float().sum(1) - 1).abs() > tolerance)


def scores_in(output: object, classes: int) -> Tensor:
    """The tensor in a model's output that has a score for each image and class.

    That is the part named `logits` or, failing that, the one of the right shape. In a tuple it is
    the first, since auxiliary heads follow the main one.
    """
    if isinstance(output, Tensor):
        return _as_rows(output, classes)
    parts = _parts_of(output)
    if (named := parts.get("logits", getattr(output, "logits", None))) is not None:
        return scores_in(named, classes)
    tensors = {key: part for key, part in parts.items() if isinstance(part, Tensor)}
    fitting = [t for t in tensors.values() if _as_rows(t, classes).shape[1:] == (classes,)]
    if len(fitting) == 1 or (fitting and isinstance(output, tuple | list)):
        return _as_rows(fitting[0], classes)
    held = listed(f"{key} ({dimensions(tensor.shape)})" for key, tensor in tensors.items())
    raise InputError(
        f"The model returns a {type(output).__name__}{held and ' with '}{held}, in which it is "
        f"not clear what the logits are. Let it return a tensor with {classes} logits for each "
        "image, one for each class, or name that part `logits`."
    )


def _parts_of(output: object) -> Mapping[object, object]:
    if isinstance(output, Mapping):
        return output
    if isinstance(output, tuple | list):
        return {f"item {index}": part for index, part in enumerate(output)}
    fields = dataclasses.fields(output) if dataclasses.is_dataclass(output) else ()
    return {field.name: getattr(output, field.name) for field in fields}


def _as_rows(scores: Tensor, classes: int) -> Tensor:
    """Undoes a squeeze of a single image's batch, or the 1x1 map that a convolution leaves."""
    if scores.shape == (classes,):
        return scores[None]
    return scores.flatten(1) if scores.shape[1:] == (classes, 1, 1) else scores
