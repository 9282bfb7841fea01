"""An .npz file of images and labels, as NumPy and Keras users save it, of any size."""

import functools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgant.common import logs
from fedgant.common.config.data import MAX_CLASSES, TaskName
from fedgant.common.data import pixels, splits
from fedgant.common.data.conversion_notes import Decoded
from fedgant.common.data.group_names import group_headings, groups_from, warn_of_separated_groups
from fedgant.common.data.image_files import origin_of
from fedgant.common.data.images import Indices, Origin, Source, Split
from fedgant.common.data.label_sets import LabelSets
from fedgant.common.data.labels import (
    SET_THE_TASK,
    Labels,
    Vocabulary,
)
from fedgant.common.data.npz_arrays import HOW_TO_SAVE, Member, keys_in, member
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_NPZ_IMAGES, MAX_NPZ_LABEL_BYTES
from fedgant.common.plan import ImageSpec
from fedgant.common.text import dimensions, listed

_logger = logs.get_logger(__name__)

_IMAGE_WORDS = ("x", "images", "image", "imgs", "data", "features", "arr0")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target", "arr1")
_NAME_KEYS = ("classes", "class_names", "label_names", "target_names")
_HIGHEST_LABEL = 1 << 53
_LONGEST_NAME_BYTES = 4096


def npz_vocabulary(path: Path, task: TaskName) -> Vocabulary:
    _, y, rows = _arrays(path, "train")
    return (_label_sets(y, rows, ()) if task == "multi-label" else _labels(y, rows)).vocabulary()


def open_npz(path: Path, spec: ImageSpec, split: Split) -> Source:
    x, y, rows = _arrays(path, split)
    if spec.is_multi_label:
        labels = _label_sets(y, rows, spec.classes).matrix(spec.classes, str(y))
    else:
        labels = _labels(y, rows).indices(spec.classes, str(y))
    origin = _origin(x, spec)
    origin = origin if rows is None else origin.select(rows)
    source = Source.of_origin(labels, origin, groups=_groups(x, rows))
    # A large file need not be unpacked at all, if the disk cache has it.
    if not source.is_large:
        source.read(np.arange(1))
    return source


def unlabelled_images(path: Path, spec: ImageSpec) -> tuple[Origin, int]:
    """The images to predict for, which are the test images if there are several sets."""
    keys = keys_in(path)
    x = _images(path, keys[0] if len(keys) == 1 else _key(path, keys, _IMAGE_WORDS, "test"))
    return _origin(x, spec), x.shape[0]


def _arrays(path: Path, split: Split) -> tuple[Member, Member, Indices | None]:
    """Finds the images, the labels and, if a `split` array chooses some, their rows."""
    keys = keys_in(path)
    x = _images(path, _key(path, keys, _IMAGE_WORDS, split))
    y = _one_for_each(x, _key(path, keys, _LABEL_WORDS, split), "labels")
    part = splits.part_named(x.key)
    if split == "test" and part == "train":
        splits.warn_of_training_images(str(x))
    if split == "train" and part not in (None, "train"):
        _logger.warning(f"Warning: {x} is trained on, since the file has no other images.")
    rows, used = None, {x.key, y.key, *_NAME_KEYS, *_group_keys(x)}
    # A single value, such as the size of the test part, marks no image.
    if "split" in keys and not part and member(path, "split").shape:
        marks = _one_for_each(x, "split", "marks")
        rows = np.array(splits.rows_to_use(_texts(marks, marks.read()), split, str(path)))
        used.add("split")
    if unused := [f"`{key}`" for key in keys if key not in used]:
        _logger.info(f"Left out of {path}, which gives `{x.key}` and `{y.key}`: {listed(unused)}.")
    return x, y, rows


def _group_keys(x: Member) -> list[str]:
    """The arrays that may hold these images' groups. For `x_train`, `groups_train` comes first."""
    keys = keys_in(x.path)
    return _group_keys_of(keys, splits.part_named(x.key)) or _group_keys_of(keys, None)


def _group_keys_of(keys: list[str], part: splits.Part | None) -> list[str]:
    named = {"".join(splits.other_words(k)): k for k in keys if splits.part_named(k) == part}
    return [named[heading] for heading in group_headings(named)]


def _groups(x: Member, rows: Indices | None) -> Indices | None:
    keys, where = keys_in(x.path), str(x.path)
    try:
        arrays = {key: _one_for_each(x, key, "groups") for key in _group_keys(x)}
        groups = groups_from({key: _group_names(array) for key, array in arrays.items()}, where)
    except InputError as error:
        _logger.warning(f"Warning: the groups are not used, so a split may separate them. {error}")
        return None
    if groups is not None and rows is not None:
        marks = member(x.path, "split")
        warn_of_separated_groups(groups, _texts(marks, marks.read()), where)
        return groups[rows]
    parts: list[splits.Part] = ["train", "validation", "test"]
    by_part = {part: found[0] for part in parts if (found := _group_keys_of(keys, part))}
    if groups is None and by_part:
        _logger.warning(
            f"Warning: {x} has no groups, since {listed(f'`{key}`' for key in by_part.values())} "
            "cannot be its own. Save an array for each split, such as `groups_train`."
        )
    # Another part's array gets its warnings when that part is opened.
    with suppress(InputError):
        names = {part: _group_names(_small(member(x.path, key))) for part, key in by_part.items()}
        with logs.sent_to():
            pooled = groups_from({"groups": chain(*names.values())}, where)
        warn_of_separated_groups(pooled, [part for part in names for _ in names[part]], where)
    return groups


def _group_names(array: Member) -> list[object]:
    if _columns(array) != 1 or array.dtype.kind not in "iufSU":
        raise InputError(
            f"{array} is {dimensions(array.shape)} of {array.dtype}. Give each image one number or "
            "one name."
        )
    return list(array.read().ravel().tolist())


def _key(path: Path, keys: list[str], words: tuple[str, ...], split: Split) -> str:
    """Finds the name of the array of images, or of labels.

    For training it prefers `x`, then one such as `x_train` or `train_images`, and then one such as
    `images`. For a test set, one such as `x_test` or else `x_val` comes before all of those.
    """

    def named(affix: str) -> list[str]:
        pattern = "|".join(f"(?:{affix}){word}|{word}(?:{affix})" for word in words)
        return [key for key in keys if re.fullmatch(pattern, key.lower().replace("_", ""))]

    exact = [words[0]] if words[0] in keys else []
    order = [exact, named("train"), named(""), named("test|val|valid")]
    if split == "test":
        order = [named("test"), named("val|valid"), exact, named(""), named("train")]
    if split == "validation":
        order = [named("val|valid"), named("test"), exact, named(""), named("train")]
    for found in order:
        if len(found) > 1:
            raise InputError(
                f"{path} has {listed(f'`{key}`' for key in found)}, and any of them could be "
                f"`{words[0]}`. {HOW_TO_SAVE}"
            )
        if found:
            return found[0]
    raise InputError(f"{path} has no array `{words[0]}`, only {listed(keys)}. {HOW_TO_SAVE}")


def _images(path: Path, key: str) -> Member:
    x = member(path, key)
    if not x.shape or x.shape[0] > MAX_NPZ_IMAGES:
        raise InputError(
            f"{x} is {dimensions(x.shape)}. Its first axis counts images, and an .npz file may "
            f"have up to {MAX_NPZ_IMAGES:,}."
        )
    return x


def _one_for_each(x: Member, key: str, what: str) -> Member:
    """Opens an array with an entry for each image, and checks its size before it is read."""
    other = member(x.path, key)
    if x.shape[:1] != other.shape[:1]:
        raise InputError(
            f"{x.path} has {x.shape[0]:,} images in `{x.key}` but {math.prod(other.shape[:1]):,} "
            f"{what} in `{key}`. `{x.key}` is {dimensions(x.shape)}, and its first axis counts "
            "images."
        )
    return _small(other)


def _small(array: Member) -> Member:
    is_long = _columns(array) > MAX_CLASSES or array.dtype.itemsize > _LONGEST_NAME_BYTES
    if is_long or array.bytes > MAX_NPZ_LABEL_BYTES:
        raise InputError(
            f"{array} is {dimensions(array.shape)} of {array.dtype}, which is too large for "
            "labels. Give each image one index from 0, or one short class name."
        )
    return array


def _columns(y: Member) -> int:
    return math.prod(y.shape[1:])


def _origin(x: Member, spec: ImageSpec) -> Origin:
    @functools.cache
    def unpacked() -> tuple[NDArray[Any], int]:
        if x.dtype.kind not in "biuf":
            raise InputError(f"{x} holds {x.dtype}, not pixels. For paths, use a .csv file.")
        # An array of the same shape that takes no memory, to refuse a wrong one unread.
        layout = _as_images(np.broadcast_to(np.uint8(0), x.shape), spec.shape)
        pixels.check_size(layout.shape[3], layout.shape[2])
        images = _as_images(x.read(), spec.shape)
        return images, 255 if spec.window else pixels.full_scale(images)

    def decode(indices: Indices) -> list[tuple[str, Decoded]]:
        try:
            images, white = unpacked()
            return [
                (f"{x.key}[{i}]", pixels.conform_array(images[i], spec, white)) for i in indices
            ]
        except pixels.PixelError as error:
            raise InputError(f"{x} is {dimensions(x.shape)} of {x.dtype}, and {error}.") from None

    return origin_of(x.path, [x.path], x.shape[0], spec, decode, x.key)


def _as_images(x: NDArray[Any], shape: pixels.Shape) -> NDArray[Any]:
    if x.ndim != 2:
        return pixels.channels_first(x, shape)
    _, height, width = shape
    side = math.isqrt(x.shape[1])
    if x.shape[1] == height * width:
        return x.reshape(-1, 1, height, width)
    if x.shape[1] == side * side and x.shape[1] != 3 * height * width:
        return x.reshape(-1, 1, side, side)
    raise pixels.PixelError(
        "flat rows do not say how their pixels and colours are laid out. Save "
        "x.reshape(-1, height, width, 3), or x.reshape(-1, 3, height, width) for CIFAR's rows"
    )


def _labels(y: Member, rows: Indices | None) -> Labels:
    columns = _columns(y) if _columns(y) > 1 else 0
    return Labels(_read_labels(y, rows), _class_names(y.path), columns)


def _label_sets(y: Member, rows: Indices | None, classes: Sequence[str]) -> LabelSets:
    if len(y.shape) == 2 and _columns(y) > 1 and y.dtype.kind in "biuf":
        marks = y.read() if rows is None else y.read()[rows]
        return LabelSets.of_columns(marks, _class_names(y.path), str(y))
    if isinstance((labels := _labels(y, rows)).values, list):
        return LabelSets.of_cells(labels.values, classes)
    return LabelSets(len(labels.values), labels, np.arange(len(labels.values)))


def _class_names(path: Path) -> list[str]:
    """The names that the file's label indices stand for, if it has them."""
    for key in (key for key in _NAME_KEYS if key in keys_in(path)):
        try:
            array = member(path, key)
            is_list = len(array.shape) == 1 and array.shape[0] <= MAX_CLASSES
            is_text = is_list and _small(array).dtype.kind in "SU"
            if is_text and len(set(names := _texts(array, array.read()))) == len(names):
                return names
        except InputError as error:
            _logger.warning(f"Warning: the class names are not used. {error}")
    return []


def _read_labels(y: Member, rows: Indices | None) -> Indices | list[str]:
    """Reads and checks the labels, which may be names, whole numbers or one-hot rows."""
    labels = y.read().ravel() if _columns(y) == 1 else y.read()
    chosen = np.arange(len(labels)) if rows is None else rows
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        names = _texts(y, labels)
        return [names[row] for row in chosen]
    if labels.ndim == 2 and labels.dtype.kind in "biuf":
        blocks = np.array_split(chosen, 1 + labels.size // pixels.VALUES_AT_ONCE)
        return np.concatenate([_hot_columns(y, labels[block], block) for block in blocks])
    if labels.ndim != 1 or labels.dtype.kind not in "biuf":
        found = f"it is {dimensions(y.shape)} of {y.dtype}"
    else:
        numbers = labels[chosen].astype(np.float64)
        is_index = (numbers >= 0) & (numbers < _HIGHEST_LABEL) & (numbers == np.rint(numbers))
        if is_index.all():
            return numbers.astype(np.int64)
        found = f"label {chosen[is_index.argmin()]} is {labels[chosen[is_index.argmin()]]}"
    raise InputError(
        f"{y} should give each image a class name, a one-hot row or a whole number from 0, but "
        f"{found}."
    )


def _hot_columns(y: Member, block: NDArray[Any], rows: Indices) -> Indices:
    is_one_hot = ((block != 0).sum(1) == 1) & (block.max(1) == 1)
    if is_one_hot.all():
        return np.asarray(block.argmax(1), np.int64)
    # The highest entry of a multi-label row with no class would make it the first class.
    is_soft = ((block >= 0).all(1) & (abs(block.sum(1, np.float64) - 1) < 0.02)).all()
    advice = "For soft labels, save y.argmax(1)." if is_soft else SET_THE_TASK
    raise InputError(
        f"{y} is {dimensions(y.shape)} but not one-hot: row {rows[is_one_hot.argmin()]} does not "
        f"have one 1 among 0s. {advice}"
    )


def _texts(array: Member, values: NDArray[Any]) -> list[str]:
    """The entries as text. Equal ones are one object, so that a long list stays small."""
    distinct: dict[object, str] = {}
    texts = []
    for value in values.flat:
        if value not in distinct:
            if len(distinct) == MAX_CLASSES:
                raise InputError(f"{array} has over {MAX_CLASSES:,} different names.")
            try:
                distinct[value] = value.decode() if isinstance(value, bytes) else str(value)
            except UnicodeDecodeError:
                raise InputError(f"The names of {array} are not UTF-8. Save them as str.") from None
        texts.append(distinct[value])
    return texts
