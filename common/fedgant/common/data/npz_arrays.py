"""The arrays in an .npz file, read so that none takes more memory than its header says."""

import io
import math
import threading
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
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.text import dimensions

HOW_TO_SAVE = "Save it with numpy.savez(path, x=images, y=labels)."
_LONGEST_HEADER = 1 << 14
_READING_A_HEADER = threading.Lock()
"""NumPy parses one with `ast`, which in Python 3.11 can fail if another thread does so too."""


@dataclass(frozen=True)
class Member:
    """An array in an .npz file, of which only the header has been read."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    header_bytes: int

    def __str__(self) -> str:
        return f"`{self.key}` in {self.path}"

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> NDArray[Any]:
        """Reads the array. A large one is mapped from disk, which numpy.load would not do."""
        cache.make_room(self.bytes)
        with _opened(self.path, self.key) as (file, _):
            file.read(self.header_bytes)
            content = cache.gathered(iter(lambda: file.read(1 << 20), b""))
            order: Any = "F" if self.is_fortran else "C"
            return content.view(self.dtype).reshape(self.shape, order=order)


def keys_in(path: Path) -> list[str]:
    if not (path.is_file() and zipfile.is_zipfile(path)):
        raise InputError(
            f"{path} is not a folder of images, a .csv or .parquet file, or a whole .npz file. "
            f"{HOW_TO_SAVE}"
        )
    with _damage_explained(str(path)), zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if not keys:
        raise InputError(f"{path} holds no arrays. If it is an archive of images, unpack it first.")
    return keys


def member(path: Path, key: str) -> Member:
    with _opened(path, key) as (file, size):
        # NumPy reads a header of any length before it refuses a long one.
        start = io.BytesIO(file.read(_LONGEST_HEADER))
        is_first = npy.read_magic(start) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        with _READING_A_HEADER:
            shape, is_fortran, dtype = read_header(start)
    found = Member(path, key, shape, dtype, is_fortran, start.tell())
    if dtype.hasobject:
        raise InputError(
            f"{found} holds Python objects, which are pickled and so are not opened. Save names "
            "as y.astype(str), and images as one array of one size. For mixed sizes, use a folder."
        )
    if not found.bytes:
        raise InputError(f"{found} is empty.")
    # The zip reader gives no more than this size, whatever the stream would unpack to.
    if size - found.header_bytes != found.bytes or min(shape, default=0) < 0:
        raise InputError(
            f"{found} is damaged: {dimensions(shape)} of {dtype} is {found.bytes:,} bytes, but it "
            f"unpacks to {size - found.header_bytes:,}. {HOW_TO_SAVE}"
        )
    return found


@contextmanager
def _opened(path: Path, key: str) -> Iterator[tuple[IO[bytes], int]]:
    with _damage_explained(f"`{key}` in {path}"), zipfile.ZipFile(path) as archive:
        entry = archive.getinfo(f"{key}.npy")
        # Python's other decompressors unpack a whole block at once, which can be gigabytes.
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed in another way than NumPy's")
        with archive.open(entry) as file:
            yield file, entry.file_size


@contextmanager
def _damage_explained(what: str) -> Iterator[None]:
    try:
        yield
    except FedgantError:
        raise
    # The zip reader, its decompressors and NumPy's header parser each have their own errors.
    except Exception as error:
        raise InputError(f"Cannot read {what}: {error}. {HOW_TO_SAVE}") from None
