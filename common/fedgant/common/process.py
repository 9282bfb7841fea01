"""Settings for a whole process: glibc's allocator, and the limit on open files.

The allocator's are only for a process that fedgant starts, and never for a user's own through the
Python API. Other C libraries are left as they are.
"""

import ctypes
import platform
import resource
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def share_one_heap() -> None:
    """Makes all threads allocate from one heap.

    That saves 200 MB, since each of gRPC's threads would have a heap that stays at its own peak.
    """
    _set(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Makes the allocator keep freed memory for reuse.

    That speeds up training, whose every step would hand its pages back and fault them in again.
    """
    _set(_M_MMAP_THRESHOLD, 32 << 20)
    _set(_M_TRIM_THRESHOLD, 256 << 20)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def allow_many_open_files() -> None:
    """Raises the soft limit on open files, since connections could use up the usual 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
