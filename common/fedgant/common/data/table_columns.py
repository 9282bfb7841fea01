"""Which columns of a table hold the images, the labels, the groups and the split."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fedgant.common.data.group_names import group_headings
from fedgant.common.data.image_files import is_picture
from fedgant.common.data.labels import loose
from fedgant.common.data.listed_files import FileFinder
from fedgant.common.data.splits import part_named
from fedgant.common.errors import InputError
from fedgant.common.text import listed

_PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
_ID_HEADINGS = {"imageid", "imagename", "imageindex", "idcode", "isicid", "sopinstanceuid"}
_LABEL_HEADINGS = {"label", "labels", "labelname", "class", "classname", "category", "target", "y"}
_LIKELY_HEADINGS = {"diagnosis", "dx", "finding", "findings", "findinglabels", "tags", "finelabel"}
"""These hold the labels if no column has one of the plainer headings."""
_ROWS_TO_FIND_IDS_IN = 5000
ON, OFF = {"1", "true"}, {"0", "false", ""}


@dataclass(frozen=True, slots=True)
class Line:
    """A row of a table, with its number in the file."""

    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class TypedColumn:
    """A Parquet column that holds more than text can: lists, or indices with their names."""

    values: Sequence[Any]
    """By the row's number."""
    names: Sequence[str]


@dataclass(frozen=True)
class Table:
    """The rows of a CSV or Parquet file, and what its columns hold."""

    path: Path
    header: list[str]
    """Empty if it has none."""
    rows: list[Line]
    with_images: list[int]
    """The columns that could be the one of images."""
    finder: FileFinder
    has_ids: bool = False
    """Whether it names its images without a suffix."""
    row_word: str = "line"
    typed: Mapping[int, TypedColumn] = field(default_factory=dict)

    def heading(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def shown(self, column: int) -> str:
        return repr(self.heading(column)) if self.header else f"column {column + 1}"

    def place(self, *rows: Line) -> str:
        numbers = listed(str(row.number) for row in rows)
        return f"{self.path}, {self.row_word}{'s' * (len(rows) > 1)} {numbers}"

    @functools.cached_property
    def values(self) -> Mapping[int, set[str]]:
        """The different cells of each column, but for blanks."""
        values = defaultdict(set)
        for row in self.rows:
            for column, cell in enumerate(row.cells):
                if cell:
                    values[column].add(cell)
        return dict(values)

    @functools.cached_property
    def path_column(self) -> int:
        columns = self.with_images
        # Numbered patients or rows may match numbered files too.
        for headings in (_PATH_HEADINGS, _ID_HEADINGS, {"id"}):
            columns = self._headed(columns, headings) or columns
        return self._the_one(columns, "path", _PATH_HEADINGS)

    @functools.cached_property
    def split_column(self) -> int | None:
        """The column named `split`, or else one that holds nothing but words such as `train`."""
        if named := self._headed(self._others, {"split"}):
            return named[0]
        for column in self._others if len(self._others) > 1 else ():
            is_label = is_label_heading(self.heading(column))
            values = self.values[column]
            if all(map(part_named, values)) and "train" in map(part_named, values) and not is_label:
                return column
        return None

    @functools.cached_property
    def group_columns(self) -> list[int]:
        """The columns that say which images belong together, with the likeliest first."""
        others = [column for column in self._others if column != self.split_column]
        # An image may be named by its patient's id, and have several rows.
        columns = {self.heading(c): c for c in [self.path_column, *reversed(others)]}
        found = [columns[heading] for heading in group_headings(columns)]
        if not (rest := [column for column in others if column not in found]):
            # With nothing else to be the label, `group` or `subject` is, but no patient's id.
            return [column for column in found if self._has_patient_ids(column)]
        named = self._headed(rest, _LABEL_HEADINGS)
        has_label = self._headed(rest, {"label"}) or not all(map(self._is_flag, named))
        if has_label or not any(map(self._is_flag, rest)):
            return found
        # In a one-hot table, `patient` may be the class beside `control`.
        return [c for c in found if not self._is_flag(c) or spelt(self.heading(c)).endswith("id")]

    @functools.cached_property
    def free_columns(self) -> list[int]:
        """The columns that may hold labels."""
        taken = {self.split_column, *self.group_columns}
        return [column for column in self._others if column not in taken]

    @functools.cached_property
    def named_labels(self) -> list[int]:
        """The columns with a heading such as `label`."""
        return self._headed(self.free_columns, self._label_headings)

    @functools.cached_property
    def likely_labels(self) -> list[int]:
        return self.named_labels or self._headed(self.free_columns, _LIKELY_HEADINGS)

    def label_column(self) -> int:
        columns = self.likely_labels or [c for c in self.typed if c in self.free_columns]
        return self._the_one(columns or self.free_columns, "label", self._label_headings)

    def blank_columns(self) -> list[int]:
        return [c for c, heading in enumerate(self.header) if heading and c not in self.values]

    def unused_columns(self, labels: Iterable[int]) -> list[str]:
        used = {self.path_column, self.split_column, *self.group_columns, *labels}
        return [self.shown(column) for column in sorted({*self.with_images, *self._others} - used)]

    @functools.cached_property
    def _others(self) -> list[int]:
        with_images = [self.path_column] if self.has_ids else self.with_images
        # pandas writes its row numbers under no heading.
        return [
            column
            for column in sorted(self.values)
            if column not in with_images and (self.heading(column) or not self.header)
        ]

    @functools.cached_property
    def _label_headings(self) -> set[str]:
        # Beside an `x`, or among other letters, `y` is a coordinate or a class.
        # NIH's table has a heading such as Spacing[x,y] with no quotes, so its comma divides it.
        headings = [self.heading(column) for column in self.free_columns]
        words = ("x" if heading.endswith("[x") else spelt(heading) for heading in headings)
        has_letters = any(len(word) == 1 and word != "y" for word in words)
        return _LABEL_HEADINGS - ({"y"} if has_letters else set())

    def _has_patient_ids(self, column: int) -> bool:
        heading = spelt(self.heading(column))
        is_yes_or_no = heading == "patient" and len(self.values.get(column, ())) <= 2
        return heading.startswith("patient") and not is_yes_or_no

    def _is_flag(self, column: int) -> bool:
        return all(
            loose(value) in ON or loose(value) in OFF for value in self.values.get(column, ())
        )

    def _headed(self, columns: list[int], headings: set[str]) -> list[int]:
        return [column for column in columns if spelt(self.heading(column)) in headings]

    def _the_one(self, columns: list[int], name: str, headings: set[str]) -> int:
        candidates = self._headed(columns, {name}) or self._headed(columns, headings) or columns
        if len(candidates) == 1:
            return candidates[0]
        shown = listed(map(self.shown, candidates), most=10)
        problem = f"could be in {shown}" if candidates else "are missing"
        raise InputError(
            f"The {name}s of {self.path} {problem}. Give it headings, with `path` and `label` "
            "above the right columns."
        )


def columns_with_paths(rows: list[Line]) -> list[int]:
    counts = Counter(c for row in rows for c, cell in enumerate(row.cells) if is_picture(cell))
    most = max(counts.values(), default=0)
    return sorted(column for column in counts if 2 * counts[column] > most)


def columns_with_ids(header: list[str], rows: list[Line], finder: FileFinder) -> list[int]:
    """Numbered files match labels and row numbers too, but those repeat, or have no heading."""
    sample = rows[:: 1 + len(rows) // _ROWS_TO_FIND_IDS_IN]
    counts = {
        column: sum(map(finder.knows, {row.cell(column) for row in sample}))
        for column, heading in enumerate(header)
        if heading and not is_label_heading(heading)
    }
    most = max(counts.values(), default=0)
    return [column for column in counts if 2 * counts[column] > most]


def is_label_heading(heading: str) -> bool:
    return spelt(heading) in _LABEL_HEADINGS


def may_be_label_heading(heading: str) -> bool:
    return is_label_heading(heading) or spelt(heading) in _LIKELY_HEADINGS


def is_image_heading(heading: str) -> bool:
    return spelt(heading) in _PATH_HEADINGS | _ID_HEADINGS


def is_known_heading(heading: str) -> bool:
    return spelt(heading) in _LABEL_HEADINGS | _PATH_HEADINGS | _ID_HEADINGS


def spelt(heading: str) -> str:
    return "".join(filter(str.isalpha, heading.lower()))
