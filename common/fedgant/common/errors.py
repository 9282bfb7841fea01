"""Errors that the command line shows as a message, never as a traceback."""

import errno


class FedgantError(Exception):
    """The message names the cause and, where there is one, the fix."""

    exit_code = 1


class InputError(FedgantError):
    """The user's config, flags or data are wrong."""

    exit_code = 2


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def explained(error: BaseException) -> FedgantError | None:
    """As the user should hear it. None for an error that nobody foresaw."""
    if isinstance(error, FedgantError):
        return error
    if not isinstance(error, OSError):
        return None
    if not is_disk_full(error):
        return FedgantError(str(error))
    where = f", so {error.filename} cannot be written" if error.filename else ""
    return FedgantError(
        f"The disk is full{where}. Nothing is lost. Free some space, and run the same command "
        "again."
    )
