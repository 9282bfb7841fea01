"""A folder with one subfolder of images per class."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedgant.common import logs
from fedgant.common.data.image_files import FOREIGN_SUFFIXES, SUFFIXES, is_picture, source_of_files
from fedgant.common.data.images import Source
from fedgant.common.data.labels import Vocabulary, composed, loose, match_names
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import counted, listed, printable

_logger = logs.get_logger(__name__)

_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "@recycle", "#recycle", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def folder_vocabulary(folder: Path) -> Vocabulary:
    # What is left out is logged when the folder is opened.
    with logs.sent_to():
        found = _list_classes(folder)
    _refuse_splits(folder, found)
    if garbled := [repr(name) for name in found if printable(name) != name]:
        raise InputError(
            f"{folder} has folders whose names are not readable text: {listed(garbled)}. That "
            "happens when an archive from another system is unpacked. Rename them."
        )
    return Vocabulary(found)


def open_folder(folder: Path, spec: ImageSpec) -> Source:
    found = _list_classes(folder)
    indices = match_names(found, spec.classes)
    problems = []
    if unknown := [name for name in found if name not in indices]:
        _refuse_splits(folder, found)
        problems.append(
            f"{folder} has folders that are not classes of this run: "
            f"{listed(map(repr, unknown), most=50)}. Rename or move them. The classes are "
            f"{listed(spec.classes, most=20)}."
        )
    names = sorted(found, key=lambda name: indices.get(name, -1))
    files = [file for name in names for file in found[name]]
    if foreign := [str(file) for file in files if file.suffix.lower() in FOREIGN_SUFFIXES]:
        problems.append(
            f"{folder} has {counted(len(foreign), 'picture')} in a format that cannot be read: "
            f"{listed(foreign, most=20)}. Convert them to JPEG or PNG, or remove them."
        )
        files = [file for file in files if file.suffix.lower() not in FOREIGN_SUFFIXES]
    labels = np.repeat([indices.get(name, -1) for name in names], [len(found[n]) for n in names])
    return source_of_files(folder, files, labels[: len(files)], spec.shape, problems)


def pictures_below(folder: Path) -> tuple[list[Path], list[Path]]:
    """Lists the pictures below a folder, and then the other files.

    The order does not depend on the file system.
    """
    files = list(_files_below(folder, {folder.resolve()}))
    readable = {(f.parent, f.stem) for f in files if f.name.lower().endswith(SUFFIXES)}

    def is_wanted(file: Path) -> bool:
        # A camera's raw file often lies beside its JPEG.
        is_twin = file.suffix.lower() in FOREIGN_SUFFIXES and (file.parent, file.stem) in readable
        return is_picture(file.name) and not is_twin

    return [f for f in files if is_wanted(f)], [f for f in files if not is_wanted(f)]


def _list_classes(folder: Path) -> dict[str, list[Path]]:
    files, subfolders = _entries(folder)
    found, others = {}, []
    for subfolder in subfolders:
        if not folder.resolve().is_relative_to(subfolder.resolve()):
            pictures, more = pictures_below(subfolder)
            others += more
            if pictures:
                found[subfolder.name] = pictures
    if not found:
        tables = [str(file) for file in files if file.suffix.lower() == ".csv"]
        raise InputError(
            f"{folder} has no images in class folders. Lay it out as {folder / 'CLASS/image.png'}, "
            f"or give a .csv file of paths and labels{f', such as {tables[0]}' if tables else ''}. "
            f"The images may be {', '.join(SUFFIXES)}."
        )
    if stray := [file.name for file in files if is_picture(file.name)]:
        _logger.info(f"Left out of {folder}, as in no class folder: {listed(stray)}.")
    if others:
        names = (str(file.relative_to(folder)) for file in others)
        _logger.info(f"Left out of {folder}, as not images that can be read: {listed(names)}.")
    return found


def _refuse_splits(folder: Path, found: dict[str, list[Path]]) -> None:
    splits = [
        name
        for name, files in found.items()
        if loose(name) in _SPLITS and all(file.parent != folder / name for file in files)
    ]
    # A single `train` among other classes is the vehicle.
    if len(splits) == len(found) or (len(splits) > 1 and "train" in map(loose, splits)):
        part = next((name for name in splits if loose(name).startswith("train")), splits[0])
        raise InputError(
            f"{folder} holds {listed(f'{name}/' for name in splits)}, and the class folders are "
            f"one level down. Give {folder / part}."
        )


def _files_below(folder: Path, above: set[Path]) -> Iterator[Path]:
    files, subfolders = _entries(folder)
    yield from files
    for subfolder in subfolders:
        # A link back up would never end.
        target = subfolder.resolve()
        if not any(place.is_relative_to(target) for place in above):
            yield from _files_below(subfolder, above | {target})


def _entries(folder: Path) -> tuple[list[Path], list[Path]]:
    """Lists a folder's files and its subfolders, less hidden ones and system files."""
    try:
        paths = sorted(folder.iterdir(), key=lambda path: (composed(path.name), path.name))
        paths = [
            p for p in paths if not p.name.startswith(".") and p.name.lower() not in _IGNORED_NAMES
        ]
        subfolders = dict.fromkeys(path for path in paths if path.is_dir())
    except OSError as error:
        raise InputError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    return [path for path in paths if path not in subfolders], list(subfolders)
