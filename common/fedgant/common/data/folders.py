"""A folder with one subfolder of images per class."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fedgant.common import logs
from fedgant.common.data import dicom, folder_layouts
from fedgant.common.data.image_files import is_picture, source_of_files
from fedgant.common.data.images import Source, Split, group_numbers
from fedgant.common.data.labels import Vocabulary, composed, match_names
from fedgant.common.data.picture_names import DICOM_SUFFIXES, FOREIGN_SUFFIXES, SUFFIXES
from fedgant.common.data.splits import part_named
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import counted, listed, printable

_logger = logs.get_logger(__name__)

_IGNORED_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "@recycle", "#recycle", "$recycle.bin", "lost+found"),
    *("system volume information", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}


def folder_vocabulary(folder: Path) -> Vocabulary:
    # What is left out is logged when the folder is opened.
    with logs.sent_to():
        found = _list_classes(folder, "train")
    folder_layouts.refuse_layout(folder, found, _tables(folder))
    if garbled := [repr(name) for name in found if printable(name) != name]:
        raise InputError(
            f"{folder} has folders whose names are not readable text: {listed(garbled)}. That "
            "happens when an archive from another system is unpacked. Rename them."
        )
    folder_layouts.doubt_classes(folder, found)
    return Vocabulary(found)


def open_folder(folder: Path, spec: ImageSpec, split: Split) -> Source:
    found = _list_classes(folder, split)
    indices = match_names(found, spec.classes)
    problems = []
    if unknown := [name for name in found if name not in indices]:
        if not indices:
            folder_layouts.refuse_layout(folder, found, _tables(folder))
        problems.append(
            f"{folder} has folders that are not classes of this run: "
            f"{listed(map(repr, unknown), most=50)}. Rename or move them. The classes are "
            f"{listed(spec.classes, most=20)}."
            + folder_layouts.hint_at_classes(folder, found, spec.classes)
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
    groups = group_numbers(dicom.patients_of(files))
    return source_of_files(folder, files, labels[: len(files)], spec, problems, groups)


def pictures_below(folder: Path) -> tuple[list[Path], list[Path]]:
    """Lists the pictures below a folder, and then the other files.

    The order does not depend on the file system.
    """
    files = list(_files_below(folder))
    pictures = _pictures_among(folder, files)
    return [f for f in files if f in pictures], [f for f in files if f not in pictures]


def _pictures_among(folder: Path, files: Sequence[Path]) -> set[Path]:
    ordinary = {file for file in files if file.name.lower().endswith(SUFFIXES)}
    rest = [file for file in files if file not in ordinary]
    # A camera's raw file often lies beside its JPEG, and a DICOM file beside its PNG.
    stems = {(file.parent, file.stem) for file in ordinary} if rest else set()
    rest = [f for f in rest if stems.isdisjoint([(f.parent, f.stem), (f.parent, f.name)])]
    foreign = {file for file in rest if file.suffix.lower() in FOREIGN_SUFFIXES}
    named = {
        file
        for file in rest
        if file.suffix.lower() in DICOM_SUFFIXES
        and (not dicom.is_dicom(file) or dicom.is_image(file))
    }
    unnamed = (
        file
        for file in rest
        if file.suffix.lower() not in DICOM_SUFFIXES
        and dicom.is_dicom(file)
        and dicom.is_image(file)
    )
    if named or not ordinary:
        return {*ordinary, *foreign, *named, *unnamed}
    # They may be what the pictures were made from, and runs on such folders have not used them.
    if first := next(unnamed, None):
        _logger.warning(
            f"Warning: {folder} holds both pictures, such as {min(ordinary).relative_to(folder)}, "
            f"and DICOM images, such as {first.relative_to(folder)}. The DICOM images are left "
            "out. To use them, remove the pictures, or rename the DICOM files to end in .dcm."
        )
    return ordinary | foreign


def _list_classes(folder: Path, split: Split) -> dict[str, list[Path]]:
    files, subfolders = _entries(folder)
    below = {
        subfolder.name: list(_files_below(subfolder))
        for subfolder in subfolders
        if not folder.resolve().is_relative_to(subfolder.resolve())
    }
    every = [file for its_files in below.values() for file in its_files]
    pictures = _pictures_among(folder, every)
    found = {name: [file for file in below[name] if file in pictures] for name in below}
    found = {name: its_pictures for name, its_pictures in found.items() if its_pictures}
    others = [file for file in files if not is_picture(file.name)]
    others += [file for file in every if file not in pictures]
    if not found:
        tables = _tables(folder)
        raise InputError(
            f"{folder} has no images in class folders. Lay it out as {folder / 'CLASS/image.png'}, "
            f"or give a .csv file of paths and labels{f', such as {tables[0]}' if tables else ''}. "
            f"The images may be {', '.join(SUFFIXES)} or DICOM."
        )
    held_out = folder_layouts.of_other_splits(folder, found, split)
    masks = set[Path]().union(*map(folder_layouts.masks_among, found.values())) - held_out
    if unused := held_out | masks:
        found = {name: [file for file in found[name] if file not in unused] for name in found}
    left_out = {
        "in no class folder": [file for file in files if is_picture(file.name)],
        "not images that can be read": others,
        "in the folder of another split": sorted(held_out),
        "masks of other images": sorted(masks),
    }
    for reason, left in left_out.items():
        if left:
            names = (str(file.relative_to(folder)) for file in left)
            _logger.info(f"Left out of {folder}, as {reason}: {listed(names)}.")
    return found


def _tables(folder: Path) -> list[Path]:
    """The CSV files in a folder or one level down, those for training first."""
    tables = [*sorted(folder.glob("[!.]*.csv")), *sorted(folder.glob("*/[!.]*.csv"))]
    return sorted(tables, key=lambda file: part_named(str(file.relative_to(folder))) != "train")


def _files_below(folder: Path) -> Iterator[Path]:
    top = folder.resolve()
    waiting, seen = [folder], set()
    while waiting:
        # Links could lead back up, or to one folder by a vast number of ways.
        target = (place := waiting.pop()).resolve()
        if target not in seen and (target == top or not top.is_relative_to(target)):
            seen.add(target)
            files, subfolders = _entries(place)
            yield from files
            waiting += reversed(subfolders)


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
