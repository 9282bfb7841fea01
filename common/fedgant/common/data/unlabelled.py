"""Images to predict for: single files, or a user's data in any form, which needs no labels."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeGuard

import numpy as np

from fedgant.common import logs
from fedgant.common.config.user_code import is_factory_path
from fedgant.common.data.conversion_notes import ConversionNotes, Decoded
from fedgant.common.data.folders import pictures_below
from fedgant.common.data.image_files import FileDecoder
from fedgant.common.data.images import CHUNK
from fedgant.common.data.npz import unlabelled_images
from fedgant.common.data.own import OwnData
from fedgant.common.data.parquet import is_parquet, unlabelled_pictures
from fedgant.common.data.pixels import Pixels
from fedgant.common.data.tables import TABLE_SUFFIXES, files_listed
from fedgant.common.data.torch_dataset import unlabelled_items
from fedgant.common.errors import InputError, noted_in
from fedgant.common.plan import ImageSpec
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)


def read_unlabelled(
    given: Sequence[OwnData], spec: ImageSpec, problems: list[str]
) -> Iterator[tuple[list[str], Pixels]]:
    """Yields the images in chunks, with their names. What cannot be read goes to `problems`."""
    paths = [data for data in given if _is_path(data)]
    notes = ConversionNotes()
    for chunk in _decoded(paths, spec, problems):
        for name, image in chunk:
            notes.add(name, image)
        yield [name for name, _ in chunk], np.stack([image.pixels for _, image in chunk])
    notes.log(listed(map(str, paths), most=2))
    for data in (data for data in given if not _is_path(data)):
        with noted_in(problems):
            found, prefix = unlabelled_items(data, spec), data if isinstance(data, Path) else "item"
            for start in range(0, len(found), CHUNK):
                pixels = np.array(found[start : start + CHUNK])
                yield [f"{prefix}[{start + row}]" for row in range(len(pixels))], pixels


def _is_path(data: OwnData) -> TypeGuard[Path]:
    return isinstance(data, Path) and not is_factory_path(data)


def _decoded(
    given: Sequence[Path], spec: ImageSpec, problems: list[str]
) -> Iterator[list[tuple[str, Decoded]]]:
    arrays = [path for path in given if path.suffix.lower() == ".npz" and path.is_file()]
    files: list[Path] = []
    in_parquet = []
    for path in given:
        with noted_in(problems):
            if path.exists() and is_parquet(path):
                in_parquet.append(unlabelled_pictures(path, problems))
            elif path not in arrays:
                files += _files(path, problems)
    for pictures in (files, *in_parquet):
        decoder = FileDecoder(pictures, spec)
        for start in range(0, len(pictures), CHUNK):
            rows = range(start, min(start + CHUNK, len(pictures)))
            with noted_in(problems):
                images, broken = decoder.decode([pictures[row] for row in rows])
                problems += broken
                if images:
                    yield images
    for path in arrays:
        with noted_in(problems):
            origin, count = unlabelled_images(path, spec)
            for start in range(0, count, CHUNK):
                chunk = origin.decode(np.arange(start, min(start + CHUNK, count)))
                yield [(f"{path}:{name}", image) for name, image in chunk]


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
