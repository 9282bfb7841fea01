"""The arrays in an .npz file: which are images and labels, and reading them whatever their size."""

import math
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedgant.common.data import cache
from fedgant.common.data.images import Split
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.wording import listed

_HOW_TO_SAVE = "Save it with numpy.savez(path, x=images, y=labels)."
_IMAGE_WORDS = ("x", "images", "image", "imgs", "data", "features", "arr0")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target", "arr1")


@dataclass(frozen=True)
class Member:
    """An array, of which only the header has been read."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __str__(self) -> str:
        return f"`{self.key}` in {self.path}"

    def read(self) -> NDArray[Any]:
        """numpy.load would need memory for all of it."""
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
    """`x`, or else one such as `x_train` or `train_images`, or else one such as `images`."""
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
