"""Models, diffs and sample batches, each in a file named by its SHA-256."""

import errno
import hashlib
import uuid
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeVar

from zlib_ng import zlib_ng

from fedgant.common.errors import FedgantError
from fedgant.common.files import (
    Content,
    open_to_overwrite,
    pieces_of,
    read_in_pieces,
    rename_durably,
    sync,
)

Result = TypeVar("Result")

_PIECE_BYTES = 1 << 18
"""Small enough to stay in the processor's cache between being read and being summed."""


class DamagedFileError(FedgantError):
    """A stored file is missing, or is not what was stored."""

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(f"{path} {problem}. Restore it from a backup, and run the command again.")
        self.path = path
        self.digest = path.stem
        self.problem = problem


class Incoming:
    """A file that is being written, with its size, hash and CRC-32 so far."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = 0
        self.crc32 = 0
        self._file = file
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: bytes | memoryview, crc32: int | None = None) -> None:
        """`crc32` is that of the data, if it has been worked out already."""
        self._file.write(data)
        self._hash.update(data)
        crc32 = zlib_ng.crc32(data) if crc32 is None else crc32
        self.crc32 = zlib_ng.crc32_combine(self.crc32, crc32, len(data))
        self.size += len(data)

    def flush(self) -> None:
        self._file.flush()

    def resume_at(self, offset: int) -> None:
        """Goes on after bytes that are there already. The sums then need `hash_again`."""
        self.size = self._file.seek(offset)

    def hash_again(self) -> None:
        """Ends the file, and takes its hash and CRC-32 from what is on the disk."""
        self.end()
        self._hash, self.crc32 = hashlib.sha256(), 0
        for piece in read_in_pieces(self.path):
            self._hash.update(piece)
            self.crc32 = zlib_ng.crc32(piece, self.crc32)

    def fill(self, content: Content) -> None:
        for piece in pieces_of(content):
            self.write(piece)
        self.sync()

    def end(self) -> None:
        """After this, the file can be read by its path."""
        self._file.truncate()
        self._file.flush()

    def sync(self) -> None:
        self.end()
        sync(self._file.fileno())


class Blobs:
    """A folder of files, each named by its SHA-256."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._spent: list[Path] = []
        """Diffs that are no longer needed. Writing over one can be much faster than a new file."""
        self._crc32s: dict[str, int] = {}
        """Of the files that this process has hashed. Checking one is several times as fast."""

    def path(self, digest: str) -> Path:
        """Where a file belongs. To read it, use `checked`."""
        return self._folder / f"{digest}.safetensors"

    def known_crc32(self, digest: str) -> int | None:
        """Of the file with this hash, if this process has hashed it and it is still stored."""
        return self._crc32s.get(digest)

    def checked(self, digest: str) -> Path:
        """The path of a file that has just been read through and found whole.

        It raises DamagedFileError otherwise.
        """
        path, known = self.path(digest), self._crc32s.get(digest)
        sha256, crc32 = hashlib.sha256(), 0
        try:
            with path.open("rb", buffering=0) as file:
                while piece := file.read(_PIECE_BYTES):
                    crc32 = zlib_ng.crc32(piece, crc32)
                    if known is None:
                        sha256.update(piece)
        except FileNotFoundError:
            raise DamagedFileError(path, "is missing") from None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            raise DamagedFileError(path, "is damaged: the disk cannot read it") from None
        if crc32 != known and sha256.hexdigest() != digest:
            raise DamagedFileError(path, "is damaged: its SHA-256 is not its name")
        self._crc32s[digest] = crc32
        return path

    @contextmanager
    def incoming(self, reuse: bool = False, at: Path | None = None) -> Iterator[Incoming]:
        """A file to write, which is deleted at the end unless it was kept or is `at` a given path.

        With `reuse`, a new one is a spent diff if there is one.
        """
        path = at or self._new_partial()
        if reuse and not path.exists() and self._spent:
            self._spent.pop().rename(path)
        try:
            with open_to_overwrite(path) as file:
                yield Incoming(path, file)
        finally:
            if not at:
                path.unlink(missing_ok=True)

    def upload_path(self, name: str, kind: str) -> Path:
        """Where a client's upload of a kind arrives. A name is never a path."""
        return self._folder / f"upload-{_mark(name)}-{kind}.partial"

    def find_uploads(self, names: Iterable[str]) -> set[tuple[str, str]]:
        """The names and kinds that have a file at their `upload_path`, or a note beside it."""
        owners = {_mark(name): name for name in names}
        found = (path.name.split(".")[0].split("-") for path in self._folder.glob("upload-*-*"))
        return {(owners[mark], kind) for _, mark, kind, *_ in found if mark in owners}

    def drop_uploads(self) -> None:
        for path in self._folder.glob("upload-*"):
            path.unlink()

    def _new_partial(self) -> Path:
        return self._folder / f"{uuid.uuid4().hex}.partial"

    def keep(self, synced: Incoming) -> str:
        rename_durably(synced.path, self.path(synced.digest))
        self._crc32s[synced.digest] = synced.crc32
        return synced.digest

    def put(self, content: Content) -> str:
        with self.incoming() as incoming:
            incoming.fill(content)
            return self.keep(incoming)

    def put_beside(self, content: Content, work: Callable[[], Result]) -> tuple[str, Result]:
        """Writes a file on another thread while `work` runs, and keeps it unless that raises."""
        with self.incoming() as incoming, ThreadPoolExecutor(1) as thread:
            written, result = thread.submit(incoming.fill, content), work()
            written.result()
            return self.keep(incoming), result

    def prune(self, needed: Set[str], reusable: Set[str] = frozenset()) -> None:
        """Deletes the files that are not needed, but keeps the `reusable` ones to write over."""
        self.drop_spent()
        for path in self._folder.glob("*.safetensors"):
            if path.stem in needed:
                continue
            self._crc32s.pop(path.stem, None)
            if path.stem in reusable:
                self._spent.append(path.rename(self._new_partial()))
            else:
                path.unlink()

    def drop_spent(self) -> None:
        while self._spent:
            self._spent.pop().unlink(missing_ok=True)

    def prepare(self) -> None:
        """Makes the folder, and clears away what a crash cut short, but for uploads."""
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.glob("*.partial"):
            if not path.name.startswith("upload-"):
                path.unlink()


def _mark(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:32]
