"""An .npz file of images and labels, as NumPy and Keras users save it."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgant.common.data import pixels
from fedgant.common.data.archives import Member, images_and_labels
from fedgant.common.data.image_files import origin_of
from fedgant.common.data.images import CHUNK, Indices, Source, Split
from fedgant.common.data.labels import Vocabulary, indices_of_numbers, indices_of_text
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.wording import Say, dimensions

_HIGHEST_LABEL = 1 << 53


def npz_vocabulary(path: Path) -> Vocabulary:
    labels = _read_labels(images_and_labels(path, "train")[1])
    if labels.dtype.kind == "U":
        return Vocabulary.of_text(labels.tolist())
    return Vocabulary(highest_index=labels.shape[1] - 1 if labels.ndim == 2 else int(labels.max()))


def open_npz(path: Path, spec: ImageSpec, split: Split, say: Say) -> Source:
    x, y = images_and_labels(path, split)
    labels = _indices(y, spec.classes, say)
    if x.shape[:1] != labels.shape:
        raise InputError(
            f"{path} has {math.prod(x.shape[:1]):,} images in `{x.key}` but {len(labels):,} labels "
            f"in `{y.key}`. `{x.key}` is {dimensions(x.shape)}, and its first axis counts images."
        )

    @functools.cache
    def unpacked() -> tuple[NDArray[Any], int]:
        if x.dtype.kind not in "biuf":
            raise InputError(f"{x} holds {x.dtype}, not pixels. For paths, use a .csv file.")
        try:
            images = pixels.channels_first(_unflattened(x.read(), spec.shape), spec.shape)
            return images, _full_scale(images)
        except ValueError as error:
            raise InputError(f"{x} is {dimensions(x.shape)} of {x.dtype}, and {error}.") from None

    def read(indices: Indices) -> pixels.Pixels:
        images, white = unpacked()
        chosen = pixels.as_uint8(images[indices], white)
        return np.stack([pixels.conform_array(image, spec.shape) for image in chosen])

    source = Source(labels, read, origin_of(path, [path], len(labels), spec.shape, x.key))
    # A large file need not be unpacked at all, if the disk cache has it.
    if not source.is_large:
        unpacked()
    return source


def _read_labels(y: Member) -> NDArray[Any]:
    """Names, whole numbers, or one-hot rows."""
    labels = y.read()
    if labels.ndim > 1 and labels.size == len(labels):
        labels = labels.ravel()
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        try:
            return np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
        except UnicodeDecodeError:
            raise InputError(f"The names of {y} are not UTF-8. Save them as str.") from None
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        is_one_hot = ((labels != 0).sum(1) == 1) & (labels.max(1) == 1)
        if is_one_hot.all():
            return labels
        raise InputError(
            f"{y} is {dimensions(y.shape)} but not one-hot: row {is_one_hot.argmin()} does not "
            "have one 1 among 0s. An image has one class. For soft labels, save y.argmax(1)."
        )
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        found = f"it is {dimensions(y.shape)} of {y.dtype}"
    else:
        numbers = labels.astype(np.float64)
        is_index = (numbers >= 0) & (numbers < _HIGHEST_LABEL) & (numbers == np.rint(numbers))
        if is_index.all():
            return labels.astype(np.int64)
        found = f"label {is_index.argmin()} is {labels[is_index.argmin()]}"
    raise InputError(
        f"{y} should give each image a class name, a one-hot row or a whole number from 0, but "
        f"{found}."
    )


def _indices(y: Member, classes: Sequence[str], say: Say) -> Indices:
    labels = _read_labels(y)
    if labels.dtype.kind == "U":
        return indices_of_text(labels.tolist(), classes, str(y))
    if labels.ndim == 1:
        return indices_of_numbers(labels, classes, str(y), say)
    if labels.shape[1] != len(classes):
        raise InputError(
            f"{y} is one-hot with {labels.shape[1]} columns, but this run has {len(classes)} "
            "classes, so it is unclear which column is which. Give a column for each of the run's "
            "classes, in their order, or save the class names."
        )
    return np.asarray(labels.argmax(1), np.int64)


def _unflattened(x: NDArray[Any], shape: pixels.Shape) -> NDArray[Any]:
    if x.ndim != 2:
        return x
    _, height, width = shape
    side = math.isqrt(x.shape[1])
    if x.shape[1] == height * width:
        return x.reshape(-1, height, width)
    if x.shape[1] == side * side and x.shape[1] != 3 * height * width:
        return x.reshape(-1, side, side)
    raise ValueError(
        "flat rows do not say how their pixels and colours are laid out. Save "
        "x.reshape(-1, height, width, 3), or x.reshape(-1, 3, height, width) for CIFAR's rows"
    )


def _full_scale(images: NDArray[Any]) -> int:
    if images.dtype == np.uint8:
        return 255
    chunks = [images[start : start + CHUNK] for start in range(0, len(images), CHUNK)]
    is_whole = images.dtype.kind != "f" or all((chunk == np.rint(chunk)).all() for chunk in chunks)
    return pixels.full_scale(float(images.min()), float(images.max()), is_whole, images.dtype)
