"""A folder with one subfolder of images per class."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fedgant.common.data.images import Indices, Source
from fedgant.common.data.pixels import Pixels, conform
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.wording import listed

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


def list_folder(folder: Path) -> dict[str, list[Path]]:
    """Each class's image files, in an order that does not depend on the file system."""
    subfolders = sorted(path for path in folder.iterdir() if path.is_dir())
    found = {
        path.name: files
        for path in subfolders
        if not _is_hidden(path.name) and (files := _images_below(path))
    }
    if not found:
        raise InputError(
            f"{folder} has no images in class folders. Lay it out as {folder / 'CLASS/image.png'}; "
            f"the files may be {', '.join(_SUFFIXES)}."
        )
    return found


def open_folder(folder: Path, spec: ImageSpec) -> Source:
    found = list_folder(folder)
    if unknown := [repr(name) for name in found if name not in spec.classes]:
        raise InputError(
            f"{folder} has folders that are not classes of this run: {listed(unknown)}. "
            f"Rename or move them. The classes are {listed(spec.classes, most=20)}."
        )
    files = [file for name in spec.classes for file in found.get(name, [])]
    counts = [len(found.get(name, [])) for name in spec.classes]

    def read(indices: Indices) -> Pixels:
        return np.stack([_decode(files[index], spec.shape) for index in indices])

    return Source(np.repeat(np.arange(len(counts)), counts), read)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _images_below(folder: Path) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    images = []
    for parent, subfolders, files in os.walk(folder, onerror=fail, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not _is_hidden(name))
        names = (n for n in sorted(files) if n.lower().endswith(_SUFFIXES) and not _is_hidden(n))
        images += [Path(parent, name) for name in names]
    return images


def _decode(file: Path, shape: tuple[int, int, int]) -> Pixels:
    try:
        with Image.open(file) as image:
            return conform(ImageOps.exif_transpose(image), shape)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the image {file}: {error}. Replace or remove it.") from None
