"""From the labels that users write to the indices of a run's classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedgant.common import logs
from fedgant.common.config.data import MAX_CLASSES
from fedgant.common.errors import InputError
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)

SET_THE_TASK = "If an image may have several classes, or none, set data.task: multi-label."


@dataclass(frozen=True)
class Vocabulary:
    """What one data set says about the classes."""

    names: Collection[str] = ()
    numbers: Collection[str] = ()
    """Text that may be names or indices."""
    highest_index: int = -1

    @staticmethod
    def of_text(labels: Iterable[str]) -> "Vocabulary":
        names = set(labels)
        if all(loose(name).isdecimal() for name in names):
            return Vocabulary(numbers={loose(name) for name in names})
        # Typed labels vary in letter case by accident, except in an alphabet.
        letters = {name for name in names if len(name) == 1}
        return Vocabulary({*letters, *_one_spelling_each([[name] for name in names - letters])})


@dataclass(frozen=True)
class Labels:
    """Labels as one data set states them."""

    values: NDArray[np.int64] | list[str]
    names: Sequence[str] = ()
    """What its indices stand for, if it says."""
    columns: int = 0
    """If the indices are those of columns of 0 and 1, the number of columns."""

    @property
    def has_names(self) -> bool:
        values = self.values
        return not isinstance(values, list) and int(values.max(initial=0)) < len(self.names)

    def vocabulary(self) -> Vocabulary:
        if isinstance(self.values, list):
            return Vocabulary.of_text(filter(None, self.values))
        if self.has_names:
            return Vocabulary(self.names)
        return Vocabulary(highest_index=int(self.values.max(initial=self.columns - 1)))

    def indices(self, classes: Sequence[str], where: str) -> NDArray[np.int64]:
        if isinstance(self.values, list):
            return indices_of_text(self.values, classes, where)
        if self.has_names and names_apply(self.names, classes, where):
            return indices_of_text([self.names[label] for label in self.values], classes, where)
        if not self.columns:
            return indices_of_numbers(self.values, classes, where)
        if self.columns != len(classes):
            raise InputError(
                f"The labels of {where} have {self.columns} columns, but this run has "
                f"{len(classes)} classes, so it is unclear which column is which. Give a column "
                "for each of the run's classes, in their order, or save the class names."
            )
        return self.values


def composed(name: str) -> str:
    """Normalises a name to NFC, since macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)


def loose(name: str) -> str:
    """Normalises a name for matching: it ignores letter case and outer spaces, and 1.0 is 1."""
    name = composed(name.strip().casefold())
    number = re.fullmatch(r"0*([0-9]{1,18})(?:[.,]0+)?", name)
    return number[1] if number else name


def match_names(names: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Maps names to class indices, leaving out a name that matches no class, or several."""
    exact = {composed(name): index for index, name in enumerate(classes)}
    alike = defaultdict(list)
    for index, name in enumerate(classes):
        alike[loose(name)].append(index)
    found = {}
    for name in set(names):
        if composed(name) in exact:
            found[name] = exact[composed(name)]
        elif len(candidates := alike[loose(name)]) == 1:
            found[name] = candidates[0]
    return found


def match_text(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Maps text labels to class indices: as names or else, if all are numbers, as indices."""
    names = set(labels)
    found = match_names(names, classes)
    if len(found) == len(names) or not all(loose(name).isdecimal() for name in names):
        return found
    as_indices = match_names(names, [str(index) for index in range(len(classes))])
    return as_indices if len(as_indices) > len(found) else found


def indices_of_text(labels: Sequence[str], classes: Sequence[str], where: str) -> NDArray[np.int64]:
    found = match_text(labels, classes)
    if unknown := sorted(set(labels) - set(found)):
        raise InputError(
            f"There are labels in {where} that are not classes of this run: "
            f"{listed(map(repr, unknown), most=50)}. {class_advice(set(labels), classes)}"
        )
    return np.array([found[label] for label in labels], np.int64)


def indices_of_numbers(
    labels: NDArray[np.int64], classes: Sequence[str], where: str
) -> NDArray[np.int64]:
    """Converts numeric labels to class indices.

    They are taken as indices, unless the classes are named by numbers and only the names fit.
    """
    numbers = [str(number) for number in np.unique(labels)]
    as_names = match_names(numbers, classes)
    are_names, are_indices = len(as_names) == len(numbers), labels.max() < len(classes)
    if are_names and not are_indices:
        return indices_of_text(labels.astype(str).tolist(), classes, where)
    if not are_indices:
        raise InputError(
            f"{where} has the label {labels.max()}, but this run's classes are numbered 0 to "
            f"{len(classes) - 1}. {class_advice(numbers, classes)}"
        )
    if are_names and any(int(number) != index for number, index in as_names.items()):
        first = next(number for number in numbers if int(number) != as_names[number])
        _logger.warning(
            f"Warning: the labels in {where} could be the names of this run's classes or their "
            f"indices from 0. They are taken as indices, so {first} is the class "
            f"{classes[int(first)]!r}. If they are names, stop and save them as y.astype(str)."
        )
    elif not are_names and labels.max() + 1 == len(numbers) < len(classes):
        # A site that lacks a class and numbers the rest by itself has just such labels.
        meant = (f"{number} is {classes[int(number)]!r}" for number in numbers)
        _logger.info(
            f"The labels in {where} are numbers with no names, and stop short of the run's "
            f"{len(classes)} classes. They are taken as the run's own: {listed(meant)}. If they "
            "mean other classes, give the names as labels."
        )
    return labels


def names_apply(names: Collection[str], classes: Sequence[str], where: str) -> bool:
    """Whether to match labels by the data's own class names, and not by their indices.

    Raises if none of the names is a class, and their number leaves open which is which.
    """
    if match_text(names, classes):
        return True
    # A run that only counts its classes has no names to match.
    if list(classes) == [str(index) for index in range(len(names))]:
        return False
    if len(names) != len(classes):
        raise InputError(
            f"The classes of {where}, {listed(map(repr, names), most=50)}, are not classes of this "
            f"run. {class_advice((), classes)}"
        )
    pairs = (f"{name!r} is {run!r}" for name, run in zip(names, classes, strict=True))
    _logger.warning(
        f"Warning: no class name in {where} is one of this run's, so its labels are matched by "
        f"their order: {listed(pairs)}. If that is wrong, give it the run's names."
    )
    return False


def class_advice(labels: Collection[str], classes: Sequence[str]) -> str:
    spelt = {loose(label) for label in labels}
    known = f"The classes are {listed(classes, most=20)}."
    if str(len(classes)) in spelt and spelt <= {str(n + 1) for n in range(len(classes))}:
        return f"If these labels count from 1, subtract 1 from each. {known}"
    if any("|" in label for label in labels):
        return f"{SET_THE_TASK} {known}"
    return known


def pooled_classes(vocabularies: Sequence[Vocabulary]) -> list[str]:
    """Lists the classes of several data sets in order: their names or, with none, their numbers."""
    names = _one_spelling_each([vocabulary.names for vocabulary in vocabularies])
    numbers = {number for vocabulary in vocabularies for number in vocabulary.numbers}
    highest = max(vocabulary.highest_index for vocabulary in vocabularies)
    if not names and highest >= 0:
        highest = min(max([highest, *map(int, numbers)]), MAX_CLASSES)
        return [str(index) for index in range(highest + 1)]
    if all(name.isdecimal() for name in names):
        return sorted([*names, *numbers - set(map(loose, names))], key=int)
    return names


def _one_spelling_each(sites: Sequence[Collection[str]]) -> list[str]:
    """Lists the sites' class names, with one spelling for each class.

    `Cat` at one site and `cat` at another are one class. If a site has both `A` and `a`, they are
    two.
    """
    spellings: dict[str, set[str]] = defaultdict(set)
    told_apart = set()
    for names in sites:
        seen = set()
        for name in set(map(composed, names)):
            spellings[key := loose(name)].add(name)
            if key in seen:
                told_apart.add(key)
            seen.add(key)
    chosen = (
        names if key in told_apart else [min(names, key=lambda name: (name != key, name))]
        for key, names in spellings.items()
    )
    return sorted(name for names in chosen for name in names)
