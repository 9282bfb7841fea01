"""Images to predict for: files, folders of them, the paths in a table, or an .npz file's array."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedgant.common import logs
from fedgant.common.data.conversion_notes import Decoded
from fedgant.common.data.folders import pictures_below
from fedgant.common.data.image_files import FileDecoder
from fedgant.common.data.images import CHUNK
from fedgant.common.data.npz import unlabelled_images
from fedgant.common.data.tables import TABLE_SUFFIXES, files_listed
from fedgant.common.errors import InputError, noted_in
from fedgant.common.plan import ImageSpec
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)


def read_unlabelled(
    given: Sequence[Path], spec: ImageSpec, problems: list[str]
) -> Iterator[list[tuple[str, Decoded]]]:
    """Yields the images in chunks, with their names. What cannot be read goes to `problems`."""
    arrays = [path for path in given if path.suffix.lower() == ".npz" and path.is_file()]
    files: list[Path] = []
    for path in given:
        with noted_in(problems):
            files += [] if path in arrays else _files(path, problems)
    decoder = FileDecoder(files, spec)
    for start in range(0, len(files), CHUNK):
        images, broken = decoder.decode(files[start : start + CHUNK])
        problems += broken
        if images:
            yield images
    for path in arrays:
        with noted_in(problems):
            origin, count = unlabelled_images(path, spec)
            for start in range(0, count, CHUNK):
                rows = np.arange(start, min(start + CHUNK, count))
                yield [(f"{path}:{name}", image) for name, image in origin.decode(rows)]


def _files(path: Path, problems: list[str]) -> list[Path]:
    if not path.exists():
        raise InputError(f"There is no image or folder {path}.")
    if not path.is_dir():
        return files_listed(path, problems) if path.suffix.lower() in TABLE_SUFFIXES else [path]
    found, others = pictures_below(path)
    if not found:
        raise InputError(f"There are no images in {path}.")
    if others:
        names = (str(file.relative_to(path)) for file in others)
        _logger.info(f"Left out of {path}, as not images that can be read: {listed(names)}.")
    return found
