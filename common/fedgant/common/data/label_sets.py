"""Multi-label data: from the ways of writing an image's classes to a row of 0 and 1."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedgant.common import logs
from fedgant.common.data.images import Indices
from fedgant.common.data.labels import (
    SET_THE_TASK,
    Labels,
    Vocabulary,
    loose,
    match_names,
    match_text,
    names_apply,
)
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_MULTI_LABELS
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

_NO_CLASS = {"", "no finding", "no findings", "none", "na", "n/a", "nan", "null"}


def means_no_class(name: str) -> bool:
    return loose(name).replace("_", " ") in _NO_CLASS


@dataclass(frozen=True)
class LabelSets:
    """Any number of labels for each image, as one data set states them."""

    images: int
    labels: Labels
    """Those of all images, one image after another."""
    owners: Indices
    """For each label, its image."""

    @staticmethod
    def of_lists(lists: Sequence[Collection[Any]], names: Sequence[str] = ()) -> "LabelSets":
        """Each list holds class names, or indices into `names` or the run's classes."""
        flat = [label for labels in lists for label in labels]
        is_text = any(isinstance(label, str) for label in flat)
        values = [*map(str, flat)] if is_text else np.array(flat, np.int64)
        owners = np.repeat(np.arange(len(lists)), [*map(len, lists)])
        return LabelSets(len(lists), Labels(values, names), owners)

    @staticmethod
    def of_cells(cells: Sequence[str], classes: Sequence[str]) -> "LabelSets":
        """Each cell is text such as `a|b`. `classes` is empty while they are being inferred."""
        split = _split_cells(set(cells), classes)
        return LabelSets.of_lists([split[cell] for cell in cells])

    @staticmethod
    def of_columns(marks: NDArray[Any], names: Sequence[str], where: str) -> "LabelSets":
        """`marks` is images x classes, with 1 for yes, 0 for no and -1 for uncertain."""
        if len(odd := np.argwhere((marks != 0) & (marks != 1) & (marks != -1))[:1]):
            raise InputError(
                f"The labels of {where} should be 0 or 1 for each class, but image {odd[0, 0]} "
                f"has {marks[tuple(odd[0])]:g}. Decide yes or no for each, as in y > 0.5."
            )
        # Without any 0, -1 is just another way to write no.
        if (unsure := int((marks == -1).sum())) and (marks == 0).any():
            _logger.warning(
                f"Warning: {where} has {counted(unsure, 'label')} of -1, which usually means "
                "uncertain. Each counts as 0, so change those that should count as 1."
            )
        owners, columns = np.nonzero(marks == 1)
        names = names if len(names) == marks.shape[1] else ()
        return LabelSets(len(marks), Labels(columns, names, marks.shape[1]), owners)

    @staticmethod
    def of_values(
        values: Sequence[Any], names: Sequence[str], classes: Sequence[str], where: str
    ) -> "LabelSets":
        """Each value is a cell, an index, a list of names or indices, or a row of 0 and 1."""
        if all(isinstance(value, str) for value in values):
            return LabelSets.of_cells(values, classes)
        lists = [value if isinstance(value, list) else [value] for value in values]
        found = {label for labels in lists for label in labels}
        if all(isinstance(label, str) for label in found):
            return LabelSets.of_lists(lists, names)
        is_numeric = all(isinstance(label, int | float) for label in found)
        is_even = len({*map(len, lists)}) == 1 and len(lists[0]) > 1
        if is_numeric and is_even and not any(label > 1 for label in found):
            return LabelSets.of_columns(np.array(lists), names, where)
        for number, labels in enumerate(lists):
            is_whole = all(
                isinstance(n, int | float) and 0 <= n < 1 << 53 and not n % 1 for n in labels
            )
            if not is_whole or len({*labels}) < len(labels):
                raise InputError(
                    f"Image {number} of {where} has the labels {labels!r:.80}. Give each image a "
                    "list of its classes' names or indices, or a 0 or 1 for each class."
                )
        return LabelSets.of_lists(lists, names)

    def one_each(self, where: str) -> Labels:
        """The labels for a single-label run."""
        counts = np.bincount(self.owners, minlength=self.images)
        if (counts != 1).any():
            first = int((counts != 1).argmax())
            raise InputError(
                f"Image {first} of {where} has {counts[first]} labels, and this run takes one. "
                f"{SET_THE_TASK}"
            )
        return self.labels

    def vocabulary(self) -> Vocabulary:
        labels = self.labels
        if isinstance(labels.values, list):
            return Vocabulary.of_text(name for name in {*labels.values} if not means_no_class(name))
        found = labels.vocabulary()
        return replace(found, names=[name for name in found.names if not means_no_class(name)])

    def matrix(self, classes: Sequence[str], where: str) -> Indices:
        """Images x the run's classes, with a 1 where the image has the class."""
        if self.images * len(classes) > MAX_MULTI_LABELS:
            raise InputError(
                f"{where} is too large: {self.images:,} images with {len(classes):,} classes each "
                f"are over {MAX_MULTI_LABELS:,} labels. Use fewer images or classes."
            )
        labels, owners = self._for(classes, where)
        matrix = np.zeros((self.images, len(classes)), np.int64)
        if len(owners) or labels.columns:
            matrix[owners, labels.indices(classes, where)] = 1
        return matrix

    def _for(self, classes: Sequence[str], where: str) -> tuple[Labels, Indices]:
        """The labels that a run with these classes takes, and their images."""
        labels, texts = self.labels, self.labels.values
        if not isinstance(texts, list):
            if not labels.has_names:
                return labels, self.owners
            if not names_apply(labels.names, classes, where):
                return replace(labels, names=()), self.owners
            texts = [labels.names[index] for index in texts]
        unused = {name for name in {*texts} if means_no_class(name)}
        unused -= {*match_names(unused, classes)}
        if labels.columns:
            unused = _unused_columns(labels.names, classes, where)
        is_used = np.array([text not in unused for text in texts], bool)
        return Labels([text for text in texts if text not in unused]), self.owners[is_used]


def _unused_columns(names: Sequence[str], classes: Sequence[str], where: str) -> set[str]:
    found = match_text(names, classes)
    if absent := [
        repr(classes[index]) for index in sorted({*range(len(classes))} - {*found.values()})
    ]:
        _logger.warning(
            f"Warning: {where} has no column for {listed(absent, most=20)}, so each of its images "
            "counts as free of those. If they were not looked for, that teaches the model to miss "
            "them: label them, or take them out of data.classes."
        )
    if unused := [name for name in names if name not in found]:
        _logger.info(
            f"Left out of {where}, as not classes of this run: {listed(map(repr, unused))}."
        )
    return {*unused}


def _split_cells(cells: Collection[str], classes: Sequence[str]) -> dict[str, list[str]]:
    """Splits each cell into names, by the one separator that the cells use."""
    whole = match_names(cells, classes)
    # pandas saves a list as ['a', 'b'].
    inner = {
        cell: re.sub(r"^\[(.*)\]$", r"\1", cell.strip()) for cell in cells if cell not in whole
    }
    texts = [text for text in inner.values() if not loose(text).isdecimal()]
    separator = next((sign for sign in "|;," if any(sign in text for text in texts)), None)
    # A name may have spaces of its own, so they separate only what is known to be a label.
    words = {word for text in texts if not means_no_class(text) for word in text.split()}
    known = match_names(words, classes)
    if not separator and not all(
        word in known or word[0] in "'\"" or word.isdecimal() for word in words
    ):
        separator = "|"

    def names_in(cell: str) -> list[str]:
        text = inner[cell]
        if text != cell.strip() and (quoted := re.findall(r"""(['"])(.*?)\1""", text)):
            return [name for _, name in quoted]
        parts = [text] if means_no_class(text) else text.split(separator)
        return [name for part in parts if (name := part.strip())]

    return {cell: [cell] if cell in whole else names_in(cell) for cell in cells}
