"""An .npz file of images and labels, as NumPy and Keras users save it, of any size."""

import functools
import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedgant.common.data import cache, pixels
from fedgant.common.data.image_files import origin_of
from fedgant.common.data.images import CHUNK, Indices, Source, Split
from fedgant.common.data.labels import Vocabulary, indices_of_numbers, indices_of_text
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import dimensions, listed

_HOW_TO_SAVE = "Save it with numpy.savez(path, x=images, y=labels)."
_IMAGE_WORDS = ("x", "images", "image", "imgs", "data", "features", "arr0")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target", "arr1")


@dataclass(frozen=True)
class Member:
    """An array in an .npz file, of which only the header has been read."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"`{self.key}` in {self.path}"

    def read(self) -> NDArray[Any]:
        """Reads the array. A large one is mapped from disk, which numpy.load would not do."""
        with _opened(self.path, self.key) as (file, (_, is_fortran, _)):
            content = cache.gathered(iter(lambda: file.read(1 << 20), b""))
            return content.view(self.dtype).reshape(self.shape, order="F" if is_fortran else "C")


def images_and_labels(path: Path, split: Split) -> tuple[Member, Member]:
    if not zipfile.is_zipfile(path):
        raise InputError(
            f"{path} is not a folder of images, a .csv file or a whole .npz file. {_HOW_TO_SAVE}"
        )
    with _damage_explained(str(path)), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not keys:
        raise InputError(f"{path} holds no arrays. If it is an archive of images, unpack it first.")
    images, labels = (_key(path, keys, words, split) for words in (_IMAGE_WORDS, _LABEL_WORDS))
    return _member(path, images), _member(path, labels)


def _key(path: Path, keys: list[str], words: tuple[str, ...], split: Split) -> str:
    """Finds the name of the array of images, or of labels.

    It prefers `x`, then one such as `x_train` or `train_images`, and then one such as `images`.
    """
    if words[0] in keys:
        return words[0]
    for affix in (split, "", "train|test|val|valid"):
        pattern = "|".join(f"(?:{affix}){word}|{word}(?:{affix})" for word in words)
        found = [key for key in keys if re.fullmatch(pattern, key.lower().replace("_", ""))]
        if len(found) > 1:
            raise InputError(
                f"{path} has {listed(f'`{key}`' for key in found)}, and any of them could be "
                f"`{words[0]}`. {_HOW_TO_SAVE}"
            )
        if found:
            return found[0]
    raise InputError(f"{path} has no array `{words[0]}`, only {listed(keys)}. {_HOW_TO_SAVE}")


def _member(path: Path, key: str) -> Member:
    with _opened(path, key) as (_, (shape, _, dtype)):
        member = Member(path, key, shape, dtype)
    if dtype.hasobject:
        raise InputError(
            f"{member} holds Python objects, which are pickled and so are not opened. Save labels "
            "as y.astype(str), and images as one array of one size. For mixed sizes, use a folder."
        )
    if not math.prod(shape):
        raise InputError(f"{member} is empty.")
    return member


_Header = tuple[tuple[int, ...], bool, np.dtype[Any]]


@contextmanager
def _opened(path: Path, key: str) -> Iterator[tuple[IO[bytes], _Header]]:
    with (
        _damage_explained(f"`{key}` in {path}"),
        zipfile.ZipFile(path) as archive,
        archive.open(f"{key}.npy") as file,
    ):
        is_first = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
        yield file, header


@contextmanager
def _damage_explained(what: str) -> Iterator[None]:
    try:
        yield
    except FedgantError:
        raise
    # The zip reader, its decompressors and NumPy's header parser each have their own errors.
    except Exception as error:
        raise InputError(f"Cannot read {what}: {error}. {_HOW_TO_SAVE}") from None


_HIGHEST_LABEL = 1 << 53


def npz_vocabulary(path: Path) -> Vocabulary:
    labels = _read_labels(images_and_labels(path, "train")[1])
    if labels.dtype.kind == "U":
        return Vocabulary.of_text(labels.tolist())
    return Vocabulary(highest_index=labels.shape[1] - 1 if labels.ndim == 2 else int(labels.max()))


def open_npz(path: Path, spec: ImageSpec, split: Split) -> Source:
    x, y = images_and_labels(path, split)
    labels = _indices(y, spec.classes)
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
    """Reads and checks the labels, which may be names, whole numbers or one-hot rows."""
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


def _indices(y: Member, classes: Sequence[str]) -> Indices:
    labels = _read_labels(y)
    if labels.dtype.kind == "U":
        return indices_of_text(labels.tolist(), classes, str(y))
    if labels.ndim == 1:
        return indices_of_numbers(labels, classes, str(y))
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
