"""Pixels that are too many to hold, kept in files and mapped into memory.

The maps are read-only and shared, so the system can drop their pages whenever it needs the room,
and clients with the same data use the same pages.
"""

import contextlib
import hashlib
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from fedgant.common.data.pixels import Pixels
from fedgant.common.errors import FedgantError, is_disk_full
from fedgant.common.files import write_atomically

LARGE_BYTES = 256 << 20
KEPT_DAYS = 14


def user_folder() -> Path:
    """The user's cache folder for fedgant. It avoids /tmp, which is often held in memory."""
    return Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "fedgant").expanduser()


def folder() -> Path:
    return user_folder() / "images"


def is_large(size: int) -> bool:
    return size > LARGE_BYTES


def is_usable() -> bool:
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder().chmod(0o700)
    except OSError as error:
        return is_disk_full(error)
    return True


def kept(
    name: str,
    version: str,
    shape: tuple[int, ...],
    chunks: Iterable[Pixels],
    notes: Callable[[], str] = lambda: "{}",
) -> tuple[Pixels, dict[str, Any]]:
    """Maps pixels from the disk cache, first writing `chunks` there if this version is missing.

    `notes` gives a JSON object once the chunks are made. It is kept after the pixels, and returned.
    """
    slot, size = _digest(name), math.prod(shape)
    path = folder() / f"{slot}.{_digest(version)}.pixels"

    def content() -> Iterator[bytes]:
        yield from (chunk.tobytes() for chunk in chunks)
        yield notes().encode()

    def stored_notes() -> dict[str, Any]:
        with path.open("rb") as file:
            file.seek(size)
            return dict(json.load(file))

    with _room_for(size), FileLock(folder() / f"{slot}.lock"):
        try:
            stored_notes()
            path.touch()
        except (FileNotFoundError, ValueError):
            for outdated in folder().glob(f"{slot}.*.pixels*"):
                outdated.unlink(missing_ok=True)
            _tidy(size)
            try:
                write_atomically(path, content(), secret=True)
            finally:
                path.with_name(f"{path.name}.partial").unlink(missing_ok=True)
        return np.asarray(np.memmap(path, np.uint8, "r", shape=shape)), stored_notes()


def make_room(size: int) -> None:
    """Makes room for this many bytes, if they are too many to hold, or raises."""
    if is_large(size) and is_usable():
        _tidy(size)


def gathered(pieces: Iterable[bytes]) -> Pixels:
    """Joins pieces into one flat array.

    A small one is held in memory. A large one is mapped from a file that is deleted with the map.
    """
    held, rest = bytearray(), iter(pieces)
    for piece in rest:
        held += piece
        if is_large(len(held)) and is_usable():
            with _room_for(None), tempfile.TemporaryFile(dir=folder()) as file:
                file.write(held)
                held.clear()
                file.writelines(rest)
                file.flush()
                return np.asarray(np.memmap(file, np.uint8, "r"))
    return np.frombuffer(held, np.uint8)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _tidy(needed: int) -> None:
    """Deletes what is long unused and then, oldest first, enough to fit `needed` bytes."""
    entries = []
    for path in folder().glob("*.pixels*"):
        with contextlib.suppress(FileNotFoundError):
            entries.append(((status := path.stat()).st_mtime, status.st_size, path))
    if shutil.disk_usage(folder()).free + sum(size for _, size, _ in entries) < needed:
        raise _no_room(needed)
    for used, _, path in sorted(entries):
        is_old = time.time() - used > KEPT_DAYS * 86_400
        if is_old or shutil.disk_usage(folder()).free < needed:
            lock = FileLock(folder() / f"{path.name.partition('.')[0]}.lock", timeout=0)
            # Whoever has it mapped keeps its pixels.
            with contextlib.suppress(Timeout), lock:
                path.unlink(missing_ok=True)


@contextlib.contextmanager
def _room_for(size: int | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if is_disk_full(error):
            raise _no_room(size) from None
        raise


def _no_room(size: int | None) -> FedgantError:
    need = f", which need {size / 1e9:,.1f} GB" if size else ""
    return FedgantError(
        f"The disk of {folder()} is too full for the decoded images{need}. Free some space, or "
        "set XDG_CACHE_HOME to a folder on a larger disk, and run the same command again."
    )
