"""Image files: which they are, and decoding many of them."""

import hashlib
import os
import stat
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fedgant.common.data.images import Indices, Origin, Source
from fedgant.common.data.pixels import Pixels, Shape, conform
from fedgant.common.errors import DataError, noted_in
from fedgant.common.process import usable_cores

SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
FOREIGN_SUFFIXES = (
    *(".heic", ".heif", ".hif", ".jxl", ".exr", ".dcm", ".dicom"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
)
"""Picture formats that Pillow cannot read."""
_MOST_THREADS = 8


def is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + FOREIGN_SUFFIXES)


def source_of_files(
    place: Path, files: Sequence[Path], labels: Indices, shape: Shape, problems: Sequence[str]
) -> Source:
    """Makes a source that decodes these image files on demand.

    If there are `problems` already, it raises them, with any broken images if those are quick to
    find.
    """

    def read(indices: Indices) -> Pixels:
        images = decode_all([files[index] for index in indices], shape)
        if broken := [image for image in images if isinstance(image, str)]:
            raise DataError(broken)
        return np.stack(images)

    source = Source(labels, read, origin_of(place, files, len(files), shape), files=files)
    if not problems:
        return source
    problems = list(problems)
    if not source.is_large:
        with noted_in(problems):
            source.load()
    raise DataError(problems)


def origin_of(
    place: Path, files: Sequence[Path], images: int, shape: Shape, part: str = ""
) -> Origin:
    digest, size = hashlib.sha256(), 0
    for file in files:
        try:
            status = file.stat()
        except OSError:
            continue  # Decoding will name it.
        # A copy may keep the size and the modification time, but never the change time.
        marks = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        digest.update(repr((os.path.abspath(file), marks)).encode())  # noqa: PTH100 (is faster)
        size += status.st_size
    name = f"{place.resolve()} {part} {shape}"
    return Origin(str(place), name, digest.hexdigest(), shape, size // max(images, 1))


def decode_all(files: Sequence[Path], shape: Shape) -> list[Pixels | str]:
    """For each file, its pixels or what is wrong with it."""
    with ThreadPoolExecutor(min(_MOST_THREADS, usable_cores())) as threads:
        return list(threads.map(lambda file: _decode(file, shape), files))


def _decode(file: Path, shape: Shape) -> Pixels | str:
    try:
        if not stat.S_ISREG((status := file.stat()).st_mode) or not status.st_size:
            return f"Cannot read the image {file}: it is empty. Replace or remove it."
        with Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return conform(image, shape)
    except UnidentifiedImageError:
        if file.suffix.lower() in FOREIGN_SUFFIXES:
            return f"Cannot read the image {file}. Convert it to JPEG or PNG."
        problem = "it is damaged, or no image"
    except Image.DecompressionBombError:
        most = 2 * (Image.MAX_IMAGE_PIXELS or 0) / 1e6
        return f"Cannot read the image {file}: it has over {most:.0f} million pixels. Shrink it."
    # Pillow's decoders raise many kinds of error at a damaged file.
    except Exception as error:
        problem = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return f"Cannot read the image {file}: {problem}. Replace or remove it."
