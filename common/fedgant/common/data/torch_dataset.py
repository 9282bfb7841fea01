"""A torch Dataset, given as it is or as MODULE:FUNCTION. It is read once, from start to end."""

import bisect
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from fedgant.common import logs
from fedgant.common.config.user_code import load_function
from fedgant.common.data import cache, pixels, site_names
from fedgant.common.data.images import Indices, ReadingProgress, Source
from fedgant.common.data.labels import Vocabulary, indices_of_numbers, indices_of_text, match_names
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import dimensions, listed

_logger = logs.get_logger(__name__)

_GENERATORS_IN_USE = threading.RLock()


def dataset_vocabulary(data: object) -> Vocabulary:
    with _seeded():
        dataset = _made(data)
        if names := _classes_of(dataset, None):
            return Vocabulary([str(name) for name in names])
        labels = [
            _named(dataset, n, label) for n, _, label in _items(dataset, site_names.title(data))
        ]
    if all(isinstance(label, int) for label in labels):
        return Vocabulary(highest_index=max(map(int, labels)))
    return Vocabulary.of_text(map(str, labels))


def open_dataset(data: object, spec: ImageSpec) -> Source:
    title = site_names.title(data)
    labels: list[int | str] = []

    def images(dataset: Any) -> Iterator[bytes]:
        is_sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        progress = ReadingProgress(title, len(dataset) if is_sized else None)
        for number, image, label in _items(dataset, title):
            progress.reached(number)
            labels.append(label)
            with _explaining_errors_in(f"use item {number} of {title}"):
                pixels = pixels_of(image, spec.shape)
            yield pixels.tobytes()

    with _seeded() as generator_states:
        dataset = _made(data)
        before = generator_states()
        pixels = cache.gathered(images(dataset)).reshape(-1, *spec.shape)
        if generator_states() != before:
            _logger.info(
                f"Reading {title} draws random numbers. It is read once, so a random transform "
                "gives each image one fixed look. Leave those out, and set data.augment instead."
            )
    indices = _indices(dataset, labels, spec.classes, title)
    return Source(indices, pixels.__getitem__, pixels=pixels)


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


def _items(dataset: Any, title: str) -> Iterator[tuple[int, object, int | str]]:
    with _explaining_errors_in(f"read {title}"):
        is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        items = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)
    number, end = 0, object()
    while True:
        with _explaining_errors_in(f"read item {number} of {title}"):
            if (item := next(items, end)) is end:
                break
            image, label = image_and_label(item)
        yield number, image, label
        number += 1
    if not number:
        raise InputError(f"There are no images in {title}.")


def _classes_of(dataset: Any, number: int | None) -> Sequence[str] | None:
    """Finds the class names for item `number`, or for all items, looking inside wrappers."""
    if getattr(dataset, "target_transform", None):
        return None
    if (classes := getattr(dataset, "classes", None)) is not None:
        return classes if isinstance(classes, list | tuple) else _as_list(classes)
    if isinstance(dataset, Subset):
        return _classes_of(dataset.dataset, None if number is None else dataset.indices[number])
    if isinstance(dataset, ConcatDataset) and number is not None:
        part = bisect.bisect_right(dataset.cumulative_sizes, number)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return _classes_of(dataset.datasets[part], number - start)
    return None


def _as_list(classes: object) -> list[str] | None:
    return classes.tolist() if isinstance(classes, np.ndarray) else None


def _named(dataset: Any, number: int, label: int | str) -> int | str:
    names = _classes_of(dataset, number)
    return str(names[label]) if names and isinstance(label, int) and label < len(names) else label


def _indices(dataset: Any, labels: list[int | str], classes: Sequence[str], title: str) -> Indices:
    own = [str(name) for name in _classes_of(dataset, None) or ()]
    is_counted = list(classes) == [str(index) for index in range(len(own))]
    # A run that only counts its classes has no names to match.
    if not is_counted or match_names(own, classes):
        labels = [_named(dataset, number, label) for number, label in enumerate(labels)]
    if all(isinstance(label, int) for label in labels):
        return indices_of_numbers(np.array(labels, np.int64), classes, title)
    return indices_of_text([str(label) for label in labels], classes, title)


@contextmanager
def _explaining_errors_in(action: str) -> Iterator[None]:
    try:
        yield
    except ItemError as error:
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


_IMAGE_KEYS = ("image", "img", "x")
_LABEL_KEYS = ("label", "target", "y")


class ItemError(Exception):
    """An item of a Dataset cannot be used. The message says why, as the end of a sentence."""


def image_and_label(item: object) -> tuple[object, int | str]:
    if isinstance(item, Mapping):
        return _under(item, _IMAGE_KEYS), _label(_under(item, _LABEL_KEYS))
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ItemError(f"it is a {type(item).__name__}, and should be a pair (image, label)")
    return item[0], _label(item[1])


def pixels_of(image: object, shape: pixels.Shape) -> pixels.Pixels:
    if isinstance(image, Image.Image):
        return pixels.conform(ImageOps.exif_transpose(image), shape)
    values = _array(image)
    if values.dtype.kind not in "biuf":
        raise ItemError(f"its image is a {type(image).__name__}. Give a PIL image or a tensor")
    try:
        (planes,) = pixels.as_uint8(pixels.channels_first(values[None], shape))
    except ValueError as error:
        raise ItemError(f"its image is {dimensions(values.shape)}, and {error}") from None
    return pixels.conform_array(planes, shape)


def _under(item: Mapping[Any, object], keys: tuple[str, ...]) -> object:
    for key in keys:
        if key in item:
            return item[key]
    raise ItemError(f"it has no key {keys[0]!r}, only {listed(map(repr, item))}")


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
    raise ItemError(f"its label is {label!r:.80}. Give one class name, or one index from 0")
