"""A CSV file of image paths and labels, as spreadsheets save it."""

import csv
import functools
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

import numpy as np

from fedgant.common.data.image_files import is_picture, source_of_files
from fedgant.common.data.images import Source
from fedgant.common.data.labels import Vocabulary, class_advice, composed, match_text
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import listed

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_SPREADSHEETS)
_PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
_LABEL_HEADINGS = {"label", "labels", "labelname", "class", "classname", "category", "target", "y"}
_HOW_TO_SAVE = 'Save it as "CSV UTF-8".'


@dataclass(frozen=True)
class Line:
    """A line of a CSV file, with its number."""

    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


@dataclass(frozen=True)
class _Row:
    line: int
    file: str
    label: str


def table_vocabulary(path: Path) -> Vocabulary:
    return Vocabulary.of_text(row.label for row in _rows(path) if row.label)


def open_table(path: Path, spec: ImageSpec) -> Source:
    rows = _rows(path)
    labels = {row.label for row in rows if row.label}
    indices = match_text(labels, spec.classes)
    problems = [
        f"{path}, {_lines([row for row in rows if row.label == label])}: {label!r} is not a class "
        f"of this run. {class_advice(labels, spec.classes)}"
        for label in sorted(labels - set(indices))[:50]
    ]
    find, first_rows = _finder(path.parent), dict[Path, _Row]()
    found: list[tuple[Path, int]] = []
    for row in rows:
        where = f"{path}, line {row.line}"
        if not (row.file and row.label):
            problems.append(f"{where}: the {'label' if row.file else 'path'} is missing.")
        elif not (file := find(Path(row.file.replace("\\", "/")))):
            problems.append(f"{where}: there is no file {row.file}. Paths start from the CSV file.")
        else:
            first, index = first_rows.setdefault(file, row), indices.get(row.label, -1)
            if indices.get(first.label, -1) != index:
                problems.append(f"{where}: {row.file} has another label on line {first.line}.")
            found.append((file, index))
    files, numbers = [file for file, _ in found], np.array([n for _, n in found], np.int64)
    return source_of_files(path, files, numbers, spec.shape, problems)


def _lines(rows: Sequence[_Row]) -> str:
    return f"{'line' if len(rows) == 1 else 'lines'} {listed(str(row.line) for row in rows)}"


def _rows(path: Path) -> list[_Row]:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet, not a CSV file. {_HOW_TO_SAVE}")
    try:
        text = path.read_text("utf-8-sig")
        # The delimiter depends on the locale. The right one leaves the most paths in cells of
        # their own.
        lines = max((_split(text, mark) for mark in "\t;,"), key=_rows_with_a_path)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. {_HOW_TO_SAVE}") from None
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}. {_HOW_TO_SAVE}") from None
    if not _rows_with_a_path(lines):
        raise InputError(
            f"No row of {path} has an image's path and a label. Write each as in photos/1.jpg,cat, "
            "with the file's suffix."
        )
    lines, file, label = choose_columns(path, lines)
    return [_Row(line.number, line.cell(file), line.cell(label)) for line in lines]


def _split(text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    lines = [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    # Excel takes a first line such as sep=; for advice on the delimiter.
    is_advice = re.match(r"sep=.\n", text)
    return [line for line in lines[1 if is_advice else 0 :] if any(line.cells)]


def _rows_with_a_path(lines: list[Line]) -> int:
    return sum(len(line.cells) > 1 and any(map(is_picture, line.cells)) for line in lines)


def _finder(start: Path) -> Callable[[Path], Path | None]:
    """Makes a function that finds a path below `start`, as Windows and macOS would.

    It ignores letter case and the Unicode form of accents.
    """

    @functools.cache
    def entries(folder: Path) -> dict[str, list[Path]]:
        alike: dict[str, list[Path]] = {}
        for entry in folder.iterdir():
            alike.setdefault(composed(entry.name).casefold(), []).append(entry)
        return alike

    def find(given: Path) -> Path | None:
        try:
            if (path := start / given).exists():
                return path
            parent = find(given.parent) if given.name else None
            matches = entries(parent).get(composed(given.name).casefold(), []) if parent else []
        except (OSError, ValueError):
            return None
        return matches[0] if len(matches) == 1 else None

    return find


def choose_columns(path: Path, lines: list[Line]) -> tuple[list[Line], int, int]:
    """The lines below any header, the column of paths, and the column of labels."""
    lines = _without_titles(lines)
    has_header = not any(map(is_picture, lines[0].cells))
    header, rows = (lines[0], lines[1:]) if has_header else (Line(0, []), lines)
    filled = sorted({column for row in rows for column, cell in enumerate(row.cells) if cell})
    pictures = {column: sum(is_picture(row.cell(column)) for row in rows) for column in filled}
    with_paths = [column for column in filled if 2 * pictures[column] > max(pictures.values())]
    # pandas writes its row numbers under no heading.
    others = [c for c in filled if c not in with_paths and (header.cell(c) or not has_header)]

    def the_one(columns: list[int], name: str, headings: set[str]) -> int:
        spelt = {column: _heading(header.cell(column)) for column in columns}
        named = [column for column in columns if spelt[column] == name]
        known = [column for column in columns if spelt[column] in headings]
        if len(candidates := named or known or columns) == 1:
            return candidates[0]
        shown = (repr(header.cell(c)) if has_header else f"column {c + 1}" for c in candidates)
        problem = f"could be in {listed(shown, most=10)}" if candidates else "are missing"
        raise InputError(
            f"The {name}s of {path} {problem}. Give it a first row of headings, with `path` and "
            "`label` above the right columns."
        )

    return (
        rows,
        the_one(with_paths, "path", _PATH_HEADINGS),
        the_one(others, "label", _LABEL_HEADINGS),
    )


def _without_titles(lines: list[Line]) -> list[Line]:
    """Drops any title lines above the header. If no row is plainly the header, it drops none."""
    above = takewhile(lambda line: not any(map(is_picture, line.cells)), lines)
    headers = [
        place
        for place, line in enumerate(above)
        if len(line.cells) > 1 and not _LABEL_HEADINGS.isdisjoint(map(_heading, line.cells))
    ]
    return lines[max(headers, default=0) :]


def _heading(cell: str) -> str:
    return "".join(filter(str.isalpha, cell.lower()))
