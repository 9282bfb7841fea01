"""A user's own data, in any of its forms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from fedgant.common.config.data import MAX_CLASSES
from fedgant.common.config.user_code import is_factory_path
from fedgant.common.data.folders import folder_vocabulary, open_folder
from fedgant.common.data.images import Source, Split
from fedgant.common.data.labels import Vocabulary, pooled_classes
from fedgant.common.data.npz import npz_vocabulary, open_npz
from fedgant.common.data.site_names import title
from fedgant.common.data.tables import TABLE_SUFFIXES, open_table, table_vocabulary
from fedgant.common.data.torch_dataset import dataset_vocabulary, open_dataset
from fedgant.common.errors import InputError
from fedgant.common.plan import MIN_SAMPLES, ImageSpec
from fedgant.common.text import counted, listed

OwnData: TypeAlias = Path | Dataset[Any]
"""A path or a Dataset. A path may be MODULE:FUNCTION, so only the user may supply it."""


def require_data(data: OwnData) -> None:
    if isinstance(data, Path) and not is_factory_path(data):
        _require_files(data)


def open_own(data: OwnData, spec: ImageSpec, split: Split = "train") -> Source:
    """Opens a user's data in any form. `split` chooses within data that has both."""
    if isinstance(data, Path) and not is_factory_path(data):
        return _open_path(data, spec, split)
    return open_dataset(data, spec, split)


def open_files(path: Path, spec: ImageSpec) -> Source:
    """Opens a folder, an .npz or a .csv file.

    It never imports code, so it is safe for data.train, which the coordinator names to clients.
    """
    if is_factory_path(path):
        raise InputError(
            f"data.train cannot be code such as {path}, since a client never imports what the "
            "coordinator names. Give a folder, an .npz or a .csv file, or give each client its "
            "own Dataset with --data."
        )
    return _open_path(path, spec, "train")


def open_site(data: OwnData, spec: ImageSpec) -> Source:
    """Opens the data that one client trains on, and checks that there is enough of it."""
    source = open_own(data, spec)
    if len(source) < MIN_SAMPLES:
        raise InputError(
            f"Too little data: {title(data)} holds {counted(len(source), 'image')}. A client needs "
            f"at least {MIN_SAMPLES}."
        )
    return source


def infer_classes(sites: Sequence[OwnData]) -> tuple[str, ...]:
    """Finds the classes: the data's names in order or, with only indices, 0 up to the highest."""
    for site in sites:
        require_data(site)
    names = pooled_classes([_vocabulary(site) for site in sites])
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"A run needs 2 to {MAX_CLASSES:,} classes, and those in {listed(map(title, sites))} "
            f"are {listed(names)}. Check the path, or list them as data.classes."
        )
    return tuple(names)


def _vocabulary(data: OwnData) -> Vocabulary:
    if not isinstance(data, Path) or is_factory_path(data):
        return dataset_vocabulary(data)
    if data.is_dir():
        return folder_vocabulary(data)
    is_table = data.suffix.lower() in TABLE_SUFFIXES
    return table_vocabulary(data) if is_table else npz_vocabulary(data)


def _open_path(path: Path, spec: ImageSpec, split: Split) -> Source:
    _require_files(path)
    if path.is_dir():
        return open_folder(path, spec, split)
    is_table = path.suffix.lower() in TABLE_SUFFIXES
    return (open_table if is_table else open_npz)(path, spec, split)


def _require_files(path: Path) -> None:
    if not path.exists():
        raise InputError(
            f"There is no data at {path.absolute()}. Give a folder with one subfolder of images "
            "per class, an .npz or .csv file, or MODULE:FUNCTION for a torch Dataset."
        )
