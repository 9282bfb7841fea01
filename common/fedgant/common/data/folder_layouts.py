"""The folders of a downloaded data set that are not classes: splits, masks and numbered parts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedgant.common import logs
from fedgant.common.data.images import Split
from fedgant.common.data.splits import other_words, part_named, part_to_use, words
from fedgant.common.errors import InputError
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)

Found = Mapping[str, Sequence[Path]]
"""The pictures below each subfolder of a folder, by its name."""

_IMAGES = {"images", "image", "imgs", "img", "jpegimages"}
_MASKS = {"masks", "mask", "labels", "annotations", "segmentation", "segmentations", "groundtruth"}
_FILLERS = {*_IMAGES, "set", "data", "dataset", "split"}
_NUMBERED = {*_IMAGES, "part", "batch", "fold", "shard", "chunk"}


def refuse_layout(folder: Path, found: Found, tables: Sequence[Path]) -> None:
    """Raises if the subfolders' names show that they are not classes."""
    table = f"a .csv file of paths and labels{f', such as {tables[0]}' if tables else ''}"
    if len(found) == 1:
        ((only, files),) = found.items()
        inner = _below(folder / only, files)
        # A lone folder above train/cat/ is a whole data set, but one above train/ may be a class.
        if any(
            _class_folders_in(folder / only / name, inner[name]) for name in _split_names(inner)
        ):
            refuse_layout(folder / only, inner, tables)
    if names := _split_names(found):
        train = next((name for name in names if part_named(name) == "train"), names[0])
        held = f"{folder} holds {_slashed(names)}"
        if place := _class_folders_in(folder / train, found[train]):
            raise InputError(f"{held}, and the class folders are further down. Give {place}.")
        raise InputError(
            f"{held}, which are parts of a data set and not classes. Give {table}, or sort the "
            f"images of {folder / train} into a folder for each class."
        )
    spelt = Counter("".join(words(name)) for name in found)
    if names := [
        name
        for name in found
        if (letters := "".join(words(name))) in _IMAGES
        or (spelt[letters] > 1 and not _NUMBERED.isdisjoint(words(name)))
    ]:
        place = _class_folders_in(folder / names[0], found[names[0]]) if len(names) == 1 else None
        raise InputError(
            f"{folder} holds {_slashed(found)}, which is how a data set is packed, and not its "
            f"classes. Give {place or table}. If they are classes, list them as data.classes."
        )


def doubt_classes(folder: Path, found: Found) -> None:
    """Warns if the classes could as well be one level down."""
    inner = [_below(folder / name, files) for name, files in found.items()]
    names = set(inner[0])
    is_alike = all(set(below) == names for below in inner)
    if is_alike and len(names) > 1 and "" not in names and not all(map(str.isdecimal, names)):
        _logger.warning(
            f"Warning: the classes of {folder} are taken to be {listed(found)}, but all their "
            f"images are in {_slashed(names)}. If those are the classes, give a folder such as "
            f"{folder / next(iter(found))}. If not, set data.classes."
        )


def hint_at_classes(folder: Path, found: Found, classes: Iterable[str]) -> str:
    """Names a folder further down whose subfolders are the run's classes, if there is one."""
    known = {name.casefold() for name in classes}
    for name, files in found.items():
        place = _class_folders_in(folder / name, files)
        if place and {inner.casefold() for inner in _below(place, files)} <= known:
            return f" To use the class folders in {place}, give that."
    return ""


def of_other_splits(folder: Path, found: Found, split: Split) -> set[Path]:
    """The pictures in folders such as cat/test/. A class need not have a folder for each split."""
    below: dict[str, list[Path]] = {}
    for name, files in found.items():
        for inner, its_files in _below(folder / name, files).items():
            below.setdefault(inner, []).extend(its_files)
    parts = {name: part_named(name) for name in _split_names(below)}
    if (wanted := part_to_use(parts.values(), split)) not in parts.values():
        return set()
    return {file for name, part in parts.items() if part != wanted for file in below[name]}


def masks_among(files: Sequence[Path]) -> set[Path]:
    """The pictures in masks/ beside images/, and those such as 7_mask.png beside 7.png."""
    by_folder: dict[tuple[str, ...], list[Path]] = {}
    for file in files:
        by_folder.setdefault(file.parts[:-1], []).append(file)
    with_images = {place[:-1] for place in by_folder if "".join(words(place[-1])) in _IMAGES}
    masks: set[Path] = set()
    for place, alongside in by_folder.items():
        if place[:-1] in with_images and "".join(words(place[-1])) in _MASKS:
            masks.update(alongside)
        elif marked := [file for file in alongside if "_mask" in file.name]:
            stems = {file.stem for file in alongside}
            for file in marked:
                image, _, rest = file.stem.rpartition("_mask")
                if image in stems and not words(rest):
                    masks.add(file)
    return masks


def _split_names(found: Found) -> list[str]:
    """The names that stand for splits. A lone `train` among classes is the vehicle."""
    rests = {
        name: tuple(word for word in other_words(name) if word not in _FILLERS)
        for name in found
        if part_named(name) not in (None, "unused")
    }
    for rest in rests.values():
        # `seg_train` goes with `seg_test`, but `bullet_train` not with `test_tube`.
        names = [name for name in rests if rests[name] == rest]
        parts = {part_named(name) for name in names}
        if ("train" in parts and len(parts) > 1) or (len(names) == len(found) and not rest):
            return names
    return []


def _below(folder: Path, files: Iterable[Path]) -> dict[str, list[Path]]:
    """Groups the files below a folder by subfolder. Those directly in it have the name ''."""
    groups: dict[str, list[Path]] = {}
    depth = len(folder.parts)
    for file in files:
        groups.setdefault(file.parts[depth] if len(file.parts) > depth + 1 else "", []).append(file)
    return groups


def _class_folders_in(folder: Path, files: Sequence[Path]) -> Path | None:
    """The first folder from here down whose images are in several subfolders."""
    while len(below := _below(folder, files)) == 1 and "" not in below:
        folder /= next(iter(below))
    names = {"".join(words(name)) for name in below if name}
    return folder if len(below) - ("" in below) > 1 and names.isdisjoint(_IMAGES) else None


def _slashed(names: Iterable[str]) -> str:
    return listed(f"{name}/" for name in sorted(names))
