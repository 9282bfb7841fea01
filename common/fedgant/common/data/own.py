"""A user's own data, in either of its forms."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedgant.common.config.data import MAX_CLASSES
from fedgant.common.data.arrays import open_npz, read_labels
from fedgant.common.data.folders import list_folder, open_folder
from fedgant.common.data.images import Source
from fedgant.common.errors import InputError
from fedgant.common.plan import MIN_SAMPLES, ImageSpec
from fedgant.common.wording import counted, listed


def require_data(path: Path) -> None:
    if not path.exists():
        raise InputError(
            f"There is no data at {path.absolute()}. Give a folder with one subfolder of images "
            "per class, or an .npz file."
        )


def open_own(path: Path, spec: ImageSpec) -> Source:
    require_data(path)
    return open_folder(path, spec) if path.is_dir() else open_npz(path, spec)


def open_site(path: Path, spec: ImageSpec) -> Source:
    """All that one client trains on."""
    source = open_own(path, spec)
    if len(source) < MIN_SAMPLES:
        raise InputError(
            f"{path} holds {counted(len(source), 'image')}. A client needs at least {MIN_SAMPLES}."
        )
    return source


def infer_classes(paths: Sequence[Path]) -> tuple[str, ...]:
    """The class folders' names in order or, with .npz files alone, 0 up to the highest label."""
    for path in paths:
        require_data(path)
    names = sorted({name for path in paths if path.is_dir() for name in list_folder(path)})
    if not names:
        highest = max(int(read_labels(path).max()) for path in paths)
        names = [str(index) for index in range(min(highest, MAX_CLASSES) + 1)]
    elif all(name.isdecimal() for name in names):
        names.sort(key=int)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"A run needs 2 to {MAX_CLASSES:,} classes, and those in {listed(map(str, paths))} "
            f"are {listed(names)}. Check the path, or list them as data.classes."
        )
    return tuple(names)


def site_name(path: Path) -> str:
    """What a client with no --name is called after."""
    name = Path(os.path.abspath(path)).name.removesuffix(".npz")  # noqa: PTH100 (keeps a link's name)
    return "".join(filter(str.isprintable, name))
