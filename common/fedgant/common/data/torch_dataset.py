"""A torch Dataset, given as it is or as MODULE:FUNCTION. It is read once, from start to end."""

import random
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from fedgant.common import logs
from fedgant.common.config.data import MAX_CLASSES, TaskName
from fedgant.common.config.user_code import load_function
from fedgant.common.data import cache, pictures, pixels, site_names
from fedgant.common.data.conversion_notes import ConversionNotes, Decoded
from fedgant.common.data.dataset_classes import LABEL_KEYS, ClassNames
from fedgant.common.data.group_names import group_headings, groups_from, warn_of_separated_groups
from fedgant.common.data.images import Indices, ReadingProgress, Source, Split
from fedgant.common.data.label_sets import LabelSets
from fedgant.common.data.labels import (
    SET_THE_TASK,
    Vocabulary,
    indices_of_numbers,
    indices_of_text,
    match_names,
    names_apply,
    pooled_classes,
)
from fedgant.common.data.splits import rows_to_use
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import dimensions, listed

_logger = logs.get_logger(__name__)

_GENERATORS_IN_USE = threading.RLock()
_IMAGE_KEYS = ("image", "img", "x", "pixel_values")


@dataclass(frozen=True)
class _Item:
    number: int
    image: object
    label: Any
    """An index or a name. In a multi-label run it may be a list of those, or of 0 and 1."""
    split: str | None
    groups: dict[str, object]


def dataset_vocabulary(data: object, task: TaskName) -> Vocabulary:
    title = site_names.title(data)
    with _seeded():
        dataset = _made(data)
        names = ClassNames(dataset)
        if task == "multi-label":
            found = {item.number: item.label for item in _items(dataset, title, task)}
            parts = [sets.vocabulary() for _, sets in _label_sets(names, found, (), title)]
            return parts[0] if len(parts) == 1 else Vocabulary(pooled_classes(parts))
        if own := names.of_all():
            return Vocabulary(list(own.values()))
        items = _items(dataset, title, task)
        labels = [_named(names, item.number, item.label) for item in items]
    if all(isinstance(label, int) for label in labels):
        return Vocabulary(highest_index=max(map(int, labels)))
    return Vocabulary.of_text(map(str, labels))


def open_dataset(data: object, spec: ImageSpec, split: Split) -> Source:
    title, notes, scales = site_names.title(data), ConversionNotes(), _Scales()
    labels: list[Any] = []
    marks: list[str | None] = []
    named_groups: list[dict[str, object]] = []

    def images(dataset: Any) -> Iterator[bytes]:
        is_sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        progress = ReadingProgress(title, len(dataset) if is_sized else None)
        for item in _items(dataset, title, spec.task):
            progress.reached(item.number)
            labels.append(item.label)
            marks.append(item.split)
            named_groups.append(item.groups)
            with _explaining_errors_in(f"use item {item.number} of {title}"):
                image = _decoded(item, spec, scales)
            notes.add(f"item {item.number}", image)
            yield image.pixels.tobytes()

    with _seeded() as generator_states:
        dataset = _made(data)
        before = generator_states()
        found = cache.gathered(images(dataset)).reshape(-1, *spec.shape)
        if generator_states() != before:
            _logger.info(
                f"Reading {title} draws random numbers. It is read once, so a random transform "
                "gives each image one fixed look. Leave those out, and set data.augment instead."
            )
    notes.log(title)
    chosen = dict(enumerate(labels))
    keys = group_headings({key: None for named in named_groups for key in named})
    groups = groups_from({key: [named.get(key) for named in named_groups] for key in keys}, title)
    if any(mark is not None for mark in marks):
        rows = rows_to_use(texts := [mark or "" for mark in marks], split, title)
        warn_of_separated_groups(groups, texts, title)
        groups = None if groups is None else groups[rows]
        chosen, whole = {row: labels[row] for row in rows}, found
        found = cache.gathered(whole[row].tobytes() for row in rows).reshape(-1, *spec.shape)
    convert = _matrix if spec.is_multi_label else _indices
    indices = convert(ClassNames(dataset), chosen, spec.classes, title)
    return Source(indices, found.__getitem__, pixels=found, groups=groups)


def unlabelled_items(data: object, spec: ImageSpec) -> pixels.Pixels:
    """The images of all items, which may be bare images. Any labels and splits are not read."""
    title, notes, scales = site_names.title(data), ConversionNotes(), _Scales()

    def images() -> Iterator[bytes]:
        for item in _items(_made(data), title, None):
            with _explaining_errors_in(f"use item {item.number} of {title}"):
                image = _decoded(item, spec, scales)
            notes.add(f"item {item.number}", image)
            yield image.pixels.tobytes()

    with _seeded():
        found = cache.gathered(images()).reshape(-1, *spec.shape)
    notes.log(title)
    return found


def _made(data: object) -> Any:
    dataset = data
    if isinstance(data, Path):
        with _explaining_errors_in(
            f"get a Dataset from {data}, which is looked for in {Path.cwd()}"
        ):
            dataset = load_function(str(data))()
    if isinstance(dataset, DataLoader):
        raise InputError(
            f"Give the Dataset itself, loader.dataset, and not {site_names.title(data)}."
        )
    is_collection = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if not is_collection or isinstance(dataset, str | dict):
        raise InputError(
            f"Cannot use {site_names.title(data)}: a torch Dataset of (image, label) is needed, "
            f"not a {type(dataset).__name__}."
        )
    return dataset


def _items(dataset: Any, title: str, task: TaskName | None) -> Iterator[_Item]:
    """Without a task, only the images are read."""
    label_of = _labels if task == "multi-label" else _label
    with _explaining_errors_in(f"read {title}"):
        is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        items = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)
    number, end = 0, object()
    while True:
        with _explaining_errors_in(f"read item {number} of {title}"):
            if (item := next(items, end)) is end:
                break
            parsed = _parsed(number, item, label_of) if task else _unlabelled(number, item)
        yield parsed
        number += 1
    if not number:
        raise InputError(f"There are no images in {title}.")


def _named(names: ClassNames, number: int, label: int | str) -> int | str:
    return (names.of_item(number) or {}).get(label, label) if isinstance(label, int) else label


def _indices(
    names: ClassNames, by_number: Mapping[int, int | str], classes: Sequence[str], title: str
) -> Indices:
    labels = list(by_number.values())
    are_numbers = all(isinstance(label, int) for label in labels)
    own = dict(sorted((names.of_all() or {}).items()))
    if not (own and are_numbers) or names_apply(own.values(), classes, title):
        labels = [_named(names, number, label) for number, label in by_number.items()]
    if not all(isinstance(label, int) for label in labels):
        return indices_of_text([str(label) for label in labels], classes, title)
    _warn_of_hidden_names(names, classes, title)
    return indices_of_numbers(np.array(labels, np.int64), classes, title)


def _matrix(
    names: ClassNames, by_number: Mapping[int, Any], classes: Sequence[str], title: str
) -> Indices:
    parts = _label_sets(names, by_number, classes, title)
    if any(not isinstance(sets.labels.values, list) and not sets.labels.names for _, sets in parts):
        _warn_of_hidden_names(names, classes, title)
    matrix = np.concatenate([sets.matrix(classes, title) for _, sets in parts])
    return matrix[np.argsort([number for numbers, _ in parts for number in numbers])]


def _label_sets(
    names: ClassNames, by_number: Mapping[int, Any], classes: Sequence[str], title: str
) -> list[tuple[list[int], LabelSets]]:
    """The items' numbers and labels, apart for each part of the Dataset that has its own names."""
    parts: dict[int, list[int]] = defaultdict(list)
    for number in by_number:
        parts[id(names.of_item(number))].append(number)
    found = []
    for numbers in parts.values():
        own = names.of_item(numbers[0]) or {}
        in_order = [
            own.get(index, str(index))
            for index in range(min(max(own, default=-1) + 1, MAX_CLASSES))
        ]
        labels = [by_number[number] for number in numbers]
        found.append((numbers, LabelSets.of_values(labels, in_order, classes, title)))
    return found


def _warn_of_hidden_names(names: ClassNames, classes: Sequence[str], title: str) -> None:
    if not names.of_all() and (hidden := names.behind_wrapper()):
        places = match_names(hidden.values(), classes)
        if moved := [index for index, name in hidden.items() if places.get(name, index) != index]:
            _logger.warning(
                f"Warning: the labels of {title} are taken as the run's indices, since a wrapper "
                f"or a target_transform may change them. But inside it, {moved[0]} is "
                f"{hidden[moved[0]]!r}, which is {places[hidden[moved[0]]]} in this run. Unless "
                "it makes that change, give the class names as labels."
            )


@contextmanager
def _explaining_errors_in(action: str) -> Iterator[None]:
    try:
        yield
    except (ItemError, pixels.PixelError) as error:
        raise InputError(f"Cannot {action}: {error}.") from None
    except Exception as error:
        raise InputError(f"Cannot {action}: {type(error).__name__}: {error}") from error


@contextmanager
def _seeded() -> Iterator[Callable[[], object]]:
    """Seeds the global generators for the block, and restores the user's afterwards.

    A restarted client must read the same images. It yields a function that gives the generators'
    states.
    """

    def states() -> object:
        _, words, position, *_ = np.random.get_state()
        in_torch = torch.get_rng_state().numpy().tobytes()
        return random.getstate(), np.asarray(words).tobytes(), position, in_torch

    with _GENERATORS_IN_USE, torch.random.fork_rng(devices=[]):
        in_python, in_numpy = random.getstate(), np.random.get_state()
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield states
        finally:
            random.setstate(in_python)
            np.random.set_state(in_numpy)


class ItemError(Exception):
    """An item of a Dataset cannot be used. The message says why, as the end of a sentence."""


def _parsed(number: int, item: object, label_of: Callable[[object], object]) -> _Item:
    if isinstance(item, Mapping):
        image, label = _under(item, _IMAGE_KEYS), label_of(_under(item, LABEL_KEYS))
        mark = item.get("split")
        keys = group_headings(key for key in item if isinstance(key, str))
        groups = {key: _plain(item[key]) for key in keys}
        return _Item(number, image, label, None if mark is None else str(mark), groups)
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ItemError(f"it is a {type(item).__name__}, and should be a pair (image, label)")
    return _Item(number, item[0], label_of(item[1]), None, {})


def _unlabelled(number: int, item: object) -> _Item:
    if isinstance(item, Mapping):
        item = _under(item, _IMAGE_KEYS)
    elif isinstance(item, tuple | list) and item:
        item = item[0]
    return _Item(number, item, None, None, {})


class _Scales:
    """Holds the items of one type to one value of white, which their type does not state."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[int, int]] = {}

    def check(self, number: int, kind: str, white: int) -> None:
        first, known = self._first.setdefault(kind, (number, white))
        if white != known:
            raise ItemError(
                f"its pixels seem to run from 0 to {white:,}, but item {first}'s to {known:,}. "
                f"{pixels.SET_A_WINDOW}, or give all images as uint8"
            )


def _decoded(item: _Item, spec: ImageSpec, scales: _Scales) -> Decoded:
    if isinstance(image := item.image, Image.Image):
        pictures.memory_share(image)
        decoded = pictures.conform(image, spec)
        if "guessed-scale" in decoded.changes and decoded.span != (0, 0):
            scales.check(item.number, image.mode, pictures.guess_white(image))
        return decoded
    values = _array(image)
    if values.dtype.kind not in "biuf":
        raise ItemError(f"its image is a {type(image).__name__}. Give a PIL image or a tensor")
    try:
        (planes,) = pixels.channels_first(values[None], spec.shape)
        white = 255 if spec.window else pixels.full_scale(planes)
        decoded = pixels.conform_array(planes, spec, white)
    except pixels.PixelError as error:
        raise ItemError(f"its image is {dimensions(values.shape)}, and {error}") from None
    if values.dtype.kind == "f" and planes.any():
        scales.check(item.number, "floats", white)
    return decoded


def _under(item: Mapping[Any, object], keys: tuple[str, ...]) -> object:
    for key in keys:
        if key in item:
            return item[key]
    raise ItemError(f"it has no key {keys[0]!r}, only {listed(map(repr, item))}")


def _plain(value: object) -> object:
    return value.squeeze().tolist() if isinstance(value, torch.Tensor | np.ndarray) else value


def _array(value: object) -> NDArray[Any]:
    if isinstance(value, torch.Tensor):
        # NumPy has no bfloat16.
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    return np.asarray(value)


def _label(label: object) -> int | str:
    values = _array(label).ravel()
    if len(values) == 1 and values.dtype.kind in "SU":
        return str(values[0].decode() if values.dtype.kind == "S" else values[0])
    if values.dtype.kind in "biuf":
        if len(values) == 1 and values[0] >= 0 and values[0] % 1 == 0:
            return int(values[0])
        if np.count_nonzero(values) == 1 and values.sum() == 1:
            return int(values.argmax())
    advice = "" if len(values) == 1 else f". {SET_THE_TASK.removesuffix('.')}"
    raise ItemError(f"its label is {label!r:.80}. Give one class name, or one index from 0{advice}")


def _labels(label: object) -> object:
    values = _array(sorted(label) if isinstance(label, set | frozenset) else label)
    if values.dtype.kind not in "biufSU":
        raise ItemError(f"its label is {label!r:.80}. Give a list of its classes, or of 0 and 1")
    values = np.char.decode(values) if values.dtype.kind == "S" else values
    return values.ravel().tolist() if values.ndim else values.item()
