"""Writing safely: files that a crash leaves whole or absent, and folders with one writer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedgant.common.errors import InputError


def write_atomically(
    path: Path, content: bytes, secret: bool = False, owner: int | None = None
) -> None:
    """A secret has mode 0600 from its first byte. Only root can give a file another `owner`."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    mode = 0o600 if secret else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if owner is not None:
                os.fchown(file.fileno(), owner, -1)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        rename_durably(partial, path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def rename_durably(source: Path, target: Path) -> None:
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def exclusive(lock_path: Path, folder: Path, user: str, flag: str) -> Iterator[None]:
    """Keeps any other `user` out of `folder`, which the command line names with `flag`."""
    # The timeout outlasts another process that only looks at the lock.
    lock = filelock.FileLock(lock_path, timeout=1)
    try:
        lock_path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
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
