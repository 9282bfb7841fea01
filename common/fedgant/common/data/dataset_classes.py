"""The names that a torch Dataset's label indices stand for, wherever libraries keep them."""

import bisect
import re
from collections.abc import Mapping, Sized
from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

Names = dict[int, str]

_CLASS, _INDEX = "(class|classes|cls|label|category|cat)s?(name)?s?", "(idx|index|id|int)s?"
_ATTRIBUTE = re.compile(
    f"classes|categories|{_CLASS}(names|map|mapping|dict)|class(list|labels)"
    f"|{_INDEX}(to|2)({_CLASS}|name)|({_CLASS}|name)(to|2){_INDEX}"
)
"""Such as `class_names`, `labels_map` or `id2label`, in lower case and without underscores."""
_WRAPPED = ("dataset", "subset", "base", "ds")
LABEL_KEYS = ("label", "target", "y", "labels")


class ClassNames:
    """Looks up the names for a Dataset's items, also inside a `Subset` or a `ConcatDataset`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._known: dict[int, Names | None] = {}

    def of_all(self) -> Names | None:
        return self._find(self._dataset, None)

    def of_item(self, number: int) -> Names | None:
        return self._find(self._dataset, number)

    def behind_wrapper(self) -> Names | None:
        """Names that may not hold, since a `target_transform` or a wrapper may change labels."""
        dataset: Any = self._dataset
        for _ in range(8):
            if names := _stated(dataset):
                return names
            inner = (getattr(dataset, attribute, None) for attribute in _WRAPPED)
            dataset = next((one for one in inner if one is not None), None)
        return None

    def _find(self, dataset: Any, number: int | None) -> Names | None:
        if getattr(dataset, "target_transform", None):
            return None
        if id(dataset) not in self._known:
            self._known[id(dataset)] = _stated(dataset)
        if names := self._known[id(dataset)]:
            return names
        if isinstance(dataset, Subset):
            return self._find(dataset.dataset, None if number is None else dataset.indices[number])
        if isinstance(dataset, ConcatDataset) and number is not None:
            part = bisect.bisect_right(dataset.cumulative_sizes, number)
            start = dataset.cumulative_sizes[part - 1] if part else 0
            return self._find(dataset.datasets[part], number - start)
        return None


def _stated(dataset: Any) -> Names | None:
    places = []
    known = (name for name in dir(dataset) if _ATTRIBUTE.fullmatch(name.lower().replace("_", "")))
    # A wrapper may hand on attributes that it does not list.
    for attribute in dict.fromkeys(["classes", "class_to_idx", "class_names", *known]):
        # A base class may have a property that it leaves unimplemented.
        with suppress(Exception):
            places.append(getattr(dataset, attribute))
    # Hugging Face's Datasets, and MedMNIST's.
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        labels = [features[key] for key in LABEL_KEYS if key in features]
        # A list of labels has the names in its inner `feature`.
        places += [getattr(getattr(one, "feature", one), "names", None) for one in labels]
    if isinstance(info := getattr(dataset, "info", None), Mapping):
        places.append(info.get("label"))
    found = [
        (isinstance(place, Mapping), names)
        for place in places
        if (names := _names(place)) and not _is_for_each_image(names, dataset)
    ]
    if not found:
        return None
    # A list of the names need not be in the order of the indices, but a mapping states them.
    first = found[0][1]
    alike = (names for is_map, names in found if is_map and {*names.values()} == {*first.values()})
    return next(alike, first)


def _names(place: object) -> Names | None:
    """Reads a list of names, or a mapping from index to name or from name to index."""
    pairs: list[tuple[Any, Any]] = []
    if isinstance(place, list | tuple) or (isinstance(place, np.ndarray) and place.ndim == 1):
        pairs = list(enumerate(place))
    elif isinstance(place, Mapping):
        is_by_name = all(isinstance(k, str) and isinstance(v, Integral) for k, v in place.items())
        pairs = [(v, k) if is_by_name else (k, v) for k, v in place.items()]
    # A mapping between numbers may go either way, so it names nothing.
    kinds = str if isinstance(place, Mapping) else str | Integral
    names = {
        int(i): str(name) for i, name in pairs if str(i).isdecimal() and isinstance(name, kinds)
    }
    return names if len(names) == len(pairs) else None


def _is_for_each_image(names: Names, dataset: Any) -> bool:
    """Whether these are the images' labels. Classes may share a name too, as ImageNet's do."""
    is_mostly_repeats = 2 * len({*names.values()}) <= len(names)
    return is_mostly_repeats and (not isinstance(dataset, Sized) or len(dataset) <= len(names))
