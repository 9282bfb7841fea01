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
