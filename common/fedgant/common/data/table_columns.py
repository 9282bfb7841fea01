"""Which columns of a table hold the paths, the labels, the groups and the split."""

from collections import Counter, defaultdict
from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from fedgant.common.data.group_names import group_headings
from fedgant.common.data.image_files import is_picture
from fedgant.common.data.labels import loose
from fedgant.common.data.splits import part_named
from fedgant.common.errors import InputError
from fedgant.common.text import listed

_PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
_LABEL_HEADINGS = {"label", "labels", "labelname", "class", "classname", "category", "target", "y"}
_ON, _OFF = {"1", "true"}, {"0", "false", ""}


@dataclass(frozen=True, slots=True)
class Line:
    """A line of a CSV file, with its number."""

    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """The rows of a CSV file below its header, if it has one, and what its columns hold."""

    def __init__(self, path: Path, lines: list[Line]) -> None:
        lines = _without_titles(lines)
        self.path = path
        self._has_header = not any(map(is_picture, lines[0].cells))
        self._header = lines[0] if self._has_header else Line(0, [])
        self.rows = lines[1:] if self._has_header else lines
        self._values: dict[int, set[str]] = defaultdict(set)
        pictures = Counter[int]()
        for row in self.rows:
            for column, cell in enumerate(row.cells):
                if cell:
                    self._values[column].add(cell)
                    pictures[column] += is_picture(cell)
        filled, most = sorted(self._values), max(pictures.values())
        self._with_paths = [column for column in filled if 2 * pictures[column] > most]
        # pandas writes its row numbers under no heading.
        self._others = [
            column
            for column in filled
            if 2 * pictures[column] <= most and (self.heading(column) or not self._has_header)
        ]

    def heading(self, column: int) -> str:
        return self._header.cell(column)

    def path_column(self) -> int:
        return self._the_one(self._with_paths, "path", _PATH_HEADINGS)

    def split_column(self) -> int | None:
        """The column named `split`, or else one that holds nothing but words such as `train`."""
        if named := [c for c in self._others if _spelt(self.heading(c)) == "split"]:
            return named[0]
        for column in self._others if len(self._others) > 1 else ():
            parts = {part_named(value) for value in self._values[column]}
            is_label = _spelt(self.heading(column)) in _LABEL_HEADINGS
            if "train" in parts and None not in parts and not is_label:
                return column
        return None

    def group_columns(self) -> list[int]:
        """The columns that say which images belong together, with the likeliest first."""
        split = self.split_column()
        columns = {self.heading(c): c for c in reversed(self._others) if c != split}
        found = [columns[heading] for heading in group_headings(columns)]
        rest = [column for column in self._others if column != split and column not in found]
        if not rest:
            # With nothing else to be the label, `group` or `subject` is, but no patient's id.
            return [
                c for c in found if "patient" in _spelt(self.heading(c)) and not self._is_flag(c)
            ]
        if any(_spelt(self.heading(column)) in _LABEL_HEADINGS for column in rest):
            return found
        # In a one-hot table, `patient` may be the class beside `control`.
        has_flags = any(map(self._is_flag, rest))
        return [
            column
            for column in found
            if not (has_flags and self._is_flag(column))
            or _spelt(self.heading(column)).endswith("id")
        ]

    def _is_flag(self, column: int) -> bool:
        return {*map(loose, self._values[column])} <= _ON | _OFF

    def label_columns(self, rows: list[Line]) -> list[int]:
        """The column of labels or, in a one-hot table, the column of each class."""
        taken = {self.split_column(), *self.group_columns()}
        columns = [column for column in self._others if column not in taken]
        spelt = {column: _spelt(self.heading(column)) for column in columns}
        # Beside an `x`, or among other letters, `y` is a coordinate or a class.
        has_letters = any(len(word) == 1 and word != "y" for word in spelt.values())
        headings = _LABEL_HEADINGS - ({"y"} if has_letters else set())
        named = [column for column in columns if spelt[column] in headings]
        binary = {column for column in columns if _is_binary(self._values[column])}
        has_label = [*spelt.values()].count("label") == 1
        could_be_hot = self._has_header and not has_label and len(binary) > 1 and {*named} <= binary
        # A lone `target` of 0 and 1 is the label, unless it is plainly one class of several.
        if could_be_hot and (
            len(named) != 1
            or (len(binary) > 2 and all(len(_hot(row, binary)) == 1 for row in rows))
        ):
            return sorted(binary)
        return [self._the_one(columns, "label", headings)]

    def labels(self, rows: list[Line], columns: list[int]) -> list[str]:
        if len(columns) == 1:
            return [row.cell(columns[0]) for row in rows]
        names = dict(zip(columns, _class_names([*map(self.heading, columns)]), strict=True))
        labels = []
        for row in rows:
            if odd := [c for c in _filled(row, names) if loose(row.cell(c)) not in _ON | _OFF]:
                raise InputError(
                    f"{self.path}, line {row.number}: {row.cell(odd[0])[:40]!r} is under "
                    f"{self._shown(odd[0])}, where a one-hot table has 0 or 1."
                )
            if len(hot := _hot(row, names)) != 1:
                raise InputError(
                    f"{self.path} has a column for each of {listed(names.values())}, but it is not "
                    f"one-hot: line {row.number} has a 1 in {len(hot)} of them. An image has one "
                    "class, and multi-label data is not supported. Keep the rows with one class, "
                    "remove columns that are no class, or name the one column to use `label`."
                )
            labels.append(names[hot[0]])
        return labels

    def unused_columns(self, used: list[int | None]) -> list[str]:
        rest = {*self._with_paths, *self._others} - {*used}
        return [self._shown(column) for column in sorted(rest)]

    def _shown(self, column: int) -> str:
        return repr(self.heading(column)) if self._has_header else f"column {column + 1}"

    def _the_one(self, columns: list[int], name: str, headings: set[str]) -> int:
        spelt = {column: _spelt(self.heading(column)) for column in columns}
        named = [column for column in columns if spelt[column] == name]
        known = [column for column in columns if spelt[column] in headings]
        if len(candidates := named or known or columns) == 1:
            return candidates[0]
        shown = listed(map(self._shown, candidates), most=10)
        problem = f"could be in {shown}" if candidates else "are missing"
        raise InputError(
            f"The {name}s of {self.path} {problem}. Give it a first row of headings, with `path` "
            "and `label` above the right columns."
        )


def _is_binary(values: set[str]) -> bool:
    """Whether a column is of 0 and 1, but for perhaps one stray text such as NA."""
    spelt = {*map(loose, values)}
    odd = spelt - _ON - _OFF
    return not odd or (len(odd) == 1 < len(spelt) and not min(odd).isdecimal())


def _filled(row: Line, columns: Container[int]) -> list[int]:
    return [c for c, cell in enumerate(row.cells) if cell not in _OFF and c in columns]


def _hot(row: Line, columns: Container[int]) -> list[int]:
    return [column for column in _filled(row, columns) if loose(row.cell(column)) in _ON]


def _class_names(headings: list[str]) -> list[str]:
    """Drops the prefix from headings such as `label_cat`, which pandas gives one-hot columns."""
    prefixes, _, names = zip(*(heading.partition("_") for heading in headings), strict=True)
    is_prefixed = len({*prefixes}) == 1 and _spelt(prefixes[0]) in _LABEL_HEADINGS and all(names)
    return list(names) if is_prefixed else headings


def _without_titles(lines: list[Line]) -> list[Line]:
    """Drops any title lines above the header. If no row is plainly the header, it drops none."""
    above = takewhile(lambda line: not any(map(is_picture, line.cells)), lines)
    known = _LABEL_HEADINGS | _PATH_HEADINGS
    headers = [
        place
        for place, line in enumerate(above)
        if len(line.cells) > 1 and not known.isdisjoint(map(_spelt, line.cells))
    ]
    return lines[max(headers, default=0) :]


def _spelt(heading: str) -> str:
    return "".join(filter(str.isalpha, heading.lower()))
