"""What a user's data is called. Kept apart from own.py, which loads torch."""

import os
from pathlib import Path

from fedgant.common.config.user_code import is_factory_path

_FILE_SUFFIXES = (".npz", ".csv", ".tsv")


def identity(data: object) -> str:
    """What a run records of a site. A module, like a relative path, is of the working directory."""
    if isinstance(data, Path):
        return str(data.absolute())
    return f"{type(data).__module__}.{type(data).__qualname__}"


def title(data: object) -> str:
    """As a message names it."""
    return str(data) if isinstance(data, Path) else f"the {type(data).__name__}"


def site_name(data: object) -> str:
    """What a client with no --name is called after."""
    if not isinstance(data, Path):
        return "client"
    if is_factory_path(data):
        return data.name.partition(":")[2]
    path = Path(os.path.abspath(data))  # noqa: PTH100 (keeps a link's name)
    name = path.stem if path.suffix.lower() in _FILE_SUFFIXES else path.name
    return "".join(filter(str.isprintable, name))
