"""A user's own data, in any of its forms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from fedgant.common import logs
from fedgant.common.config.data import MAX_CLASSES, TaskName
from fedgant.common.config.user_code import is_factory_path
from fedgant.common.data.csv_files import read_csv
from fedgant.common.data.folders import folder_vocabulary, open_folder
from fedgant.common.data.images import Source, Split
from fedgant.common.data.label_sets import means_no_class
from fedgant.common.data.labels import SET_THE_TASK, Vocabulary, pooled_classes
from fedgant.common.data.multi_label_folders import open_multi_label_folder
from fedgant.common.data.npz import npz_vocabulary, open_npz
from fedgant.common.data.parquet import is_parquet, open_parquet, parquet_vocabulary
from fedgant.common.data.site_names import title
from fedgant.common.data.tables import TABLE_SUFFIXES, open_table, table_vocabulary
from fedgant.common.data.torch_dataset import dataset_vocabulary, open_dataset
from fedgant.common.errors import InputError
from fedgant.common.plan import MIN_SAMPLES, ImageSpec
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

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
    """Opens a folder, or a CSV, .npz or Parquet file.

    It never imports code, so it is safe for data.train, which the coordinator names to clients.
    """
    if is_factory_path(path):
        raise InputError(
            f"data.train cannot be code such as {path}, since a client never imports what the "
            "coordinator names. Give a folder or a .csv, .npz or .parquet file, or give each "
            "client its own Dataset with --data."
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


def infer_classes(sites: Sequence[OwnData], task: TaskName = "single-label") -> tuple[str, ...]:
    """Finds the classes: the data's names in order or, with only indices, 0 up to the highest."""
    for site in sites:
        require_data(site)
    names = pooled_classes([_vocabulary(site, task) for site in sites])
    parts = [part.strip() for name in names for part in name.split("|")]
    if task == "single-label" and len({*parts}) < len(parts) > len(names):
        _logger.warning(
            f"Warning: there are labels such as {next(name for name in names if '|' in name)!r} in "
            f"{listed(map(title, sites))}, and each counts as a class of its own. {SET_THE_TASK}"
        )
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"A run needs 2 to {MAX_CLASSES:,} classes, and those in {listed(map(title, sites))} "
            f"are {listed(names)}. Check the path, or list them as data.classes."
        )
    return tuple(names)


def _vocabulary(data: OwnData, task: TaskName) -> Vocabulary:
    if not isinstance(data, Path) or is_factory_path(data):
        return dataset_vocabulary(data, task)
    if data.is_dir() and not is_parquet(data):
        names = folder_vocabulary(data).names
        return Vocabulary([n for n in names if task == "single-label" or not means_no_class(n)])
    # What is left out is logged when the data is opened.
    with logs.sent_to():
        if is_parquet(data):
            return parquet_vocabulary(data, task)
        if data.suffix.lower() in TABLE_SUFFIXES:
            return table_vocabulary(read_csv(data), task)
        return npz_vocabulary(data, task)


def _open_path(path: Path, spec: ImageSpec, split: Split) -> Source:
    _require_files(path)
    if is_parquet(path):
        return open_parquet(path, spec, split)
    if path.is_dir():
        opener = open_multi_label_folder if spec.is_multi_label else open_folder
        return opener(path, spec, split)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return open_table(read_csv(path), spec, split)
    return open_npz(path, spec, split)


def _require_files(path: Path) -> None:
    if not path.exists():
        raise InputError(
            f"There is no data at {path.absolute()}. Give a folder with one subfolder of images "
            "per class, a .csv, .npz or .parquet file, or MODULE:FUNCTION for a torch Dataset."
        )
