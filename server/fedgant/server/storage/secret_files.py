"""Writing under state/access/, so that the user who runs the coordinator can still read it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from fedgant.common.errors import InputError
from fedgant.common.files import write_atomically


@contextmanager
def locked_secret(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Keeps other writers out, and gives the function that replaces the file."""
    folder, lock = path.parent, path.with_suffix(".lock")
    folder.parent.mkdir(parents=True, exist_ok=True)
    owner = folder.parent.stat().st_uid
    if os.geteuid() not in (0, owner):
        raise InputError(f"{folder.parent} belongs to user {owner}. Run this as that user.")
    folder.mkdir(exist_ok=True)
    other = None if owner == os.geteuid() else owner
    with filelock.FileLock(lock):
        for made in () if other is None else (folder, lock):
            os.chown(made, owner, -1, follow_symlinks=False)
        yield lambda content: write_atomically(path, content, secret=True, owner=other)
