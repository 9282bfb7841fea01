"""One item of a user's Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedgant.common.data import pixels
from fedgant.common.wording import dimensions, listed

_IMAGE_KEYS = ("image", "img", "x")
_LABEL_KEYS = ("label", "target", "y")


class ItemError(Exception):
    """Says what is wrong with the item, as the end of a sentence."""


def image_and_label(item: object) -> tuple[object, int | str]:
    if isinstance(item, Mapping):
        return _under(item, _IMAGE_KEYS), _label(_under(item, _LABEL_KEYS))
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ItemError(f"it is a {type(item).__name__}, and should be a pair (image, label)")
    return item[0], _label(item[1])


def pixels_of(image: object, shape: pixels.Shape) -> pixels.Pixels:
    if isinstance(image, Image.Image):
        return pixels.conform(ImageOps.exif_transpose(image), shape)
    values = _array(image)
    if values.dtype.kind not in "biuf":
        raise ItemError(f"its image is a {type(image).__name__}. Give a PIL image or a tensor")
    try:
        (planes,) = pixels.as_uint8(pixels.channels_first(values[None], shape))
    except ValueError as error:
        raise ItemError(f"its image is {dimensions(values.shape)}, and {error}") from None
    return pixels.conform_array(planes, shape)


def _under(item: Mapping[Any, object], keys: tuple[str, ...]) -> object:
    for key in keys:
        if key in item:
            return item[key]
    raise ItemError(f"it has no key {keys[0]!r}, only {listed(map(repr, item))}")


def _array(value: object) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _label(label: object) -> int | str:
    values = _array(label).ravel()
    if len(values) == 1 and values.dtype.kind in "SU":
        return str(values[0].decode() if values.dtype.kind == "S" else values[0])
    if values.dtype.kind in "biuf":
        if len(values) == 1 and values[0] >= 0 and values[0] % 1 == 0:
            return int(values[0])
        if np.count_nonzero(values) == 1 and values.sum() == 1:
            return int(values.argmax())
    raise ItemError(f"its label is {label!r:.80}. Give one class name, or one index from 0")
