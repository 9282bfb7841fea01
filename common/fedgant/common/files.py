"""Files: writing them so that a crash leaves them whole or absent, locking and hashing them."""

import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedgant.common.errors import InputError

Content = bytes | Iterable[bytes | memoryview]
"""A file's content, whole or in pieces."""


class InUseError(InputError):
    """Another process holds a folder's lock."""


def pieces_of(content: Content) -> Iterable[bytes | memoryview]:
    return [content] if isinstance(content, bytes) else content


def read_in_pieces(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            yield piece


def for_owner_alone(path: str, flags: int) -> int:
    """An `opener` for `open`, which gives a new file mode 0600 from its first byte."""
    return os.open(path, flags, 0o600)


def close_to_others(files: Iterable[Path]) -> None:
    """Gives mode 0600 to those that exist, which an earlier release made without it."""
    for file in files:
        # Not every file system has modes.
        with suppress(OSError):
            if not file.is_symlink():
                file.chmod(0o600)


def write_atomically(
    path: Path,
    content: Content,
    secret: bool = False,
    owner: int | None = None,
    durable: bool = True,
) -> None:
    """Writes a file so that a crash cannot leave it half written.

    A secret is for its owner alone. Only root can give a file another `owner`. A file that is
    not `durable` does not wait for the disk, so a power cut may lose or damage it.
    """
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        with open(partial, "xb", opener=for_owner_alone if secret else None) as file:
            if owner is not None:
                os.fchown(file.fileno(), owner, -1)
            file.writelines(pieces_of(content))
            file.flush()
            if durable:
                sync(file.fileno())
        if durable:
            rename_durably(partial, path)
        else:
            partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def open_to_overwrite(path: Path, secret: bool = True) -> BinaryIO:
    """Opens a file to write over in place, which keeps its blocks and cached pages.

    The caller must call `truncate` once all is written.
    """
    # Another link to it, such as a backup's, must keep its content.
    if path.exists() and path.stat().st_nlink > 1:
        path.unlink()
    if secret:
        close_to_others([path])
    mode = 0o600 if secret else 0o666
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags & ~os.O_TRUNC, mode))


def sync(descriptor: int) -> None:
    """Makes what was written to an open file or folder outlast a power cut."""
    # On macOS, fsync ends at the drive's cache. It is all that some file systems there offer.
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, full_sync)
            return
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        sync(folder)
    finally:
        os.close(folder)


def rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    sync_folder(target.parent)


@contextmanager
def exclusive(
    lock_path: Path, folder: Path, user: str, flag: str, patience: float = 1
) -> Iterator[None]:
    """Locks `folder` against any other `user`. `flag` names the folder in the error message."""
    # Every command imports this module, and few of them lock anything.
    import filelock

    # The default patience outlasts another process that only looks at the lock.
    lock = filelock.FileLock(lock_path, timeout=patience, thread_local=False)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InUseError(
            f"Another {user} is using {folder}. Stop it, or choose another {flag}."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write in {folder}: {error.strerror}. Choose another {flag}."
        ) from None
    try:
        yield
    finally:
        lock.release()


def is_locked(lock_path: Path, shared: bool = True) -> bool:
    """Whether a process holds this lock through `exclusive`.

    Looking takes a shared lock for a moment. Without `shared`, those who look count too.
    """
    try:
        with lock_path.open("r+b") as file:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def user_state_folder() -> Path:
    """Where a site keeps what outlasts a run. Unlike the cache, it must not be lost."""
    return Path(os.getenv("XDG_STATE_HOME") or "~/.local/state", "fedgant").expanduser()


def sha256(content: Content) -> str:
    digest = hashlib.sha256()
    for piece in pieces_of(content):
        digest.update(piece)
    return digest.hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
