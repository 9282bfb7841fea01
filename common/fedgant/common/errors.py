"""Errors that the command line shows as a message, never as a traceback."""


class FedgantError(Exception):
    """The message names the cause and, where there is one, the fix."""

    exit_code = 1


class InputError(FedgantError):
    """The user's config, flags or data are wrong."""

    exit_code = 2
