"""An .npz file with `x` (uint8 images) and `y` (class indices)."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedgant.common.data.images import Indices, Source
from fedgant.common.data.pixels import Pixels, conform
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.wording import dimensions, listed

_UNREADABLE = (EOFError, OSError, RuntimeError, ValueError, zipfile.BadZipFile, zlib.error)
_HOW_TO_SAVE = "Save it with numpy.savez(path, x=images, y=labels)."


def read_labels(path: Path) -> Indices:
    y = _read_array(path, "y")
    if y.ndim != 1 or y.dtype.kind not in "iu" or not y.size or y.min() < 0:
        raise InputError(
            f"`y` in {path} should be one class index per image, a whole number from 0, "
            f"but it is {dimensions(y.shape)} of {y.dtype}."
        )
    return y.astype(np.int64)


def open_npz(path: Path, spec: ImageSpec) -> Source:
    labels = read_labels(path)
    if labels.max() >= len(spec.classes):
        raise InputError(
            f"`y` in {path} has the label {labels.max()}, but this run's classes are numbered "
            f"0 to {len(spec.classes) - 1}: {listed(spec.classes, most=20)}."
        )
    x = _channels_first(_read_array(path, "x"), spec.shape, path)
    if len(x) != len(labels):
        raise InputError(f"{path} has {len(x):,} images in `x` but {len(labels):,} labels in `y`.")
    if x.shape[1:] == spec.shape:
        return Source(labels, x.__getitem__)

    def read(indices: Indices) -> Pixels:
        planes = (image[0] if len(image) == 1 else image.transpose(1, 2, 0) for image in x[indices])
        return np.stack([conform(Image.fromarray(image), spec.shape) for image in planes])

    return Source(labels, read)


def _read_array(path: Path, key: str) -> NDArray[Any]:
    try:
        if not zipfile.is_zipfile(path):
            raise InputError(
                f"{path} is neither a folder of images nor an .npz file. {_HOW_TO_SAVE}"
            )
        with np.load(path) as archive:
            if key not in archive:
                found = listed(archive.files) or "nothing"
                raise InputError(f"{path} has no array `{key}`, only {found}. {_HOW_TO_SAVE}")
            return np.asarray(archive[key])
    except _UNREADABLE as error:
        raise InputError(f"Cannot read `{key}` in {path}: {error}. {_HOW_TO_SAVE}") from None


def _channels_first(x: NDArray[Any], shape: tuple[int, int, int], path: Path) -> Pixels:
    if x.dtype != np.uint8:
        raise InputError(
            f"`x` in {path} is {x.dtype}, not uint8. Scale the pixels to 0..255 and save "
            "x.astype('uint8')."
        )
    if x.size and x.ndim == 3:
        return x[:, None]
    if x.size and x.ndim == 4:
        if x.shape[3] in (1, 3, 4) and x.shape[1:] != shape:
            return x.transpose(0, 3, 1, 2)
        if x.shape[1] in (1, 3, 4):
            return x
    raise InputError(
        f"`x` in {path} is {dimensions(x.shape)}. It should be images x height x width, with 1, 3 "
        "or 4 channels, if any, before or after the height and width."
    )
