"""What a user's data is called. Kept apart from own.py, which loads torch."""

import os
from pathlib import Path

from fedgant.common.config.user_code import is_factory_path

_FILE_SUFFIXES = (".npz", ".csv", ".tsv", ".parquet")


def identity(data: object) -> str:
    """Identifies a site's data for the run's record: by its absolute path, or a Dataset's type.

    MODULE:FUNCTION is taken from the working directory, as a relative path is.
    """
    if isinstance(data, Path):
        return str(data.absolute())
    return f"{type(data).__module__}.{type(data).__qualname__}"


def title(data: object) -> str:
    """Names a user's data for a message."""
    return str(data) if isinstance(data, Path) else f"the {type(data).__name__}"


def site_name(data: object) -> str:
    """Derives the name of a client with no --name from its data."""
    if not isinstance(data, Path):
        return "client"
    if is_factory_path(data):
        return data.name.partition(":")[2]
    path = Path(os.path.abspath(data))  # noqa: PTH100 (keeps a link's name)
    name = path.stem if path.suffix.lower() in _FILE_SUFFIXES else path.name
    return "".join(filter(str.isprintable, name))
