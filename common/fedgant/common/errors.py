"""Errors that the command line shows as a message, never as a traceback."""

import errno
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class FedgantError(Exception):
    """An error for the user to read. The message names the cause and, if there is one, the fix."""

    exit_code = 1


class InputError(FedgantError):
    """The user's config, flags or data are wrong."""

    exit_code = 2


class ProxyLoginError(InputError):
    """A proxy refuses the password. Trying it again and again would get its account locked."""


class UnreachableError(FedgantError):
    """A run's status is not to be had now, and may be later."""


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that the GPU is out of memory.

    Only torch's CUDA allocator has a type for this. The driver, cuBLAS, cuDNN and MPS say it in the
    message.
    """
    said = f"{type(error).__name__}: {error}"
    return isinstance(error, RuntimeError) and bool(
        re.search("^OutOfMemoryError|out of memory|ALLOC(ATION)?_FAILED", said)
    )


def explained(error: BaseException) -> FedgantError | None:
    """Converts an error into one for the user to read. Returns None for an unforeseen error."""
    if isinstance(error, FedgantError):
        return error
    if is_out_of_memory(error):
        return FedgantError(
            "The GPU is out of memory. Stop whatever else uses it (see nvidia-smi), or choose "
            "another with --device cuda:N, or --device cpu. Then run the command again."
        )
    if not isinstance(error, OSError):
        return None
    if isinstance(error, PermissionError) and error.filename:
        return FedgantError(
            f"Cannot use {error.filename}: {error.strerror}. Run this as the user who owns it or, "
            "if it is a part of their run, ask them for a `fedgant export`."
        )
    if not is_disk_full(error):
        return FedgantError(str(error))
    where = f", so {error.filename} cannot be written" if error.filename else ""
    return FedgantError(
        f"The disk is full{where}. Nothing is lost. Free some space, and run the same command "
        "again."
    )


_MOST_SHOWN = 200


class DataError(InputError):
    """One or more problems with the user's data, reported together."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(problems)
        self.problems = list(problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        lines = [f"The data has {len(self.problems):,} problems:", *self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"and {len(self.problems) - _MOST_SHOWN:,} more.")
        return "\n  ".join(lines)


@contextmanager
def noted_in(problems: list[str]) -> Iterator[None]:
    """Adds an InputError to `problems`, and goes on after the block."""
    try:
        yield
    except InputError as error:
        problems += error.problems if isinstance(error, DataError) else [str(error)]
