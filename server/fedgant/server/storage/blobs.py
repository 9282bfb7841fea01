"""Models, diffs and sample batches, each in a file named by its SHA-256."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fedgant.common.files import Content, pieces_of, rename_durably


class Incoming:
    """A file that is being written, with its size and hash so far."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.size = 0
        self._file = file
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._hash.update(data)
        self.size += len(data)

    def sync(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())


class Blobs:
    """A folder of files, each named by its SHA-256."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, digest: str) -> Path:
        return self._folder / f"{digest}.safetensors"

    @contextmanager
    def incoming(self) -> Iterator[Incoming]:
        """A new file to write, which is deleted at the end unless it was kept."""
        path = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            with path.open("wb") as file:
                yield Incoming(path, file)
        finally:
            path.unlink(missing_ok=True)

    def keep(self, synced: Incoming) -> str:
        rename_durably(synced.path, self.path(synced.digest))
        return synced.digest

    def put(self, content: Content) -> str:
        with self.incoming() as incoming:
            for piece in pieces_of(content):
                incoming.write(piece)
            incoming.sync()
            return self.keep(incoming)

    def prune(self, needed: Set[str]) -> None:
        """Deletes every stored file that is not in `needed`."""
        for path in self._folder.glob("*.safetensors"):
            if path.stem not in needed:
                path.unlink()

    def prepare(self) -> None:
        """Makes the folder, and clears away uploads that a crash cut short."""
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.glob("*.partial"):
            path.unlink()
