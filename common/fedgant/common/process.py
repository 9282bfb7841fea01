"""Settings of glibc's allocator, for the whole process. Other C libraries are left as they are."""

import ctypes
import platform
import resource
from contextlib import suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def share_one_heap() -> None:
    """Each of gRPC's threads would have a heap that stays at its own peak: 200 MB in all."""
    _set(_M_ARENA_MAX, 1)


def keep_freed_memory() -> None:
    """Each training step would hand its tensors' pages back, and fault them in again."""
    _set(_M_MMAP_THRESHOLD, 32 << 20)
    _set(_M_TRIM_THRESHOLD, 256 << 20)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def allow_many_open_files() -> None:
    """Under the usual soft limit of 1,024, connections could leave none for files."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
