"""The names that a torch Dataset's label indices stand for, wherever libraries keep them."""

import bisect
from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

Names = dict[int, str]

_ATTRIBUTES = (
    *("classes", "class_to_idx", "idx_to_class", "class_names", "label_names", "categories"),
    *("id2label", "label2id", "class_to_index", "label_to_idx", "idx_to_label", "label_map"),
)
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
    places = [getattr(dataset, attribute, None) for attribute in _ATTRIBUTES]
    # Hugging Face's Datasets, and MedMNIST's.
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        places += [getattr(features[key], "names", None) for key in LABEL_KEYS if key in features]
    if isinstance(info := getattr(dataset, "info", None), Mapping):
        places.append(info.get("label"))
    found = [(isinstance(place, Mapping), names) for place in places if (names := _names(place))]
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
    names = {int(index): str(name) for index, name in pairs if str(index).isdecimal()}
    # With repeats, it has an entry for each image, or several names for a class.
    return names if len({*names.values()}) == len(pairs) else None
