"""A CSV file of image paths and labels, as spreadsheets save it."""

import csv
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from fedgant.common import logs
from fedgant.common.data.group_names import groups_from, warn_of_separated_groups
from fedgant.common.data.image_files import is_picture, source_of_files
from fedgant.common.data.images import Indices, Source, Split
from fedgant.common.data.labels import Vocabulary, class_advice, composed, match_text
from fedgant.common.data.splits import part_named, rows_to_use
from fedgant.common.data.table_columns import Line, Table
from fedgant.common.errors import DataError, InputError
from fedgant.common.limits import MAX_TABLE_BYTES, MAX_TABLE_CELLS, MAX_TABLE_ROWS
from fedgant.common.plan import ImageSpec
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)

_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *_SPREADSHEETS)
_HOW_TO_SAVE = 'Save it as "CSV UTF-8".'
_LINES_TO_JUDGE_BY = 1000
_MOST_COLUMNS = 20_000
_DEEPEST_PATH = 100
_MOST_PROBLEMS = 10_000


@dataclass(frozen=True, slots=True)
class _Row:
    line: int
    file: str
    label: str


def table_vocabulary(path: Path) -> Vocabulary:
    table = _read(path)
    marks = table.split_column()
    is_held_out = marks is not None and all(
        part_named(row.cell(marks)) != "train" for row in table.rows
    )
    # What is left out is logged when the table is opened.
    with logs.sent_to():
        rows = _rows(table, "test" if is_held_out else "train")
    return Vocabulary.of_text(row.label for row in rows if row.label)


def open_table(path: Path, spec: ImageSpec, split: Split) -> Source:
    rows = _rows(table := _read(path), split)
    labels = {row.label for row in rows if row.label}
    indices = match_text(labels, spec.classes)
    problems = [
        f"{path}, {_lines([row for row in rows if row.label == label])}: {label!r} is not a class "
        f"of this run. {class_advice(labels, spec.classes)}"
        for label in sorted(labels - set(indices))[:50]
    ]
    find, first_rows = _finder(path.parent), dict[Path, _Row]()
    found: list[tuple[Path, int]] = []
    repeats = []
    for row in rows:
        where = f"{path}, line {row.line}"
        if len(problems) == _MOST_PROBLEMS:
            raise DataError([f"{where} and the rest were not checked.", *problems])
        if not (row.file and row.label):
            problems.append(f"{where}: the {'label' if row.file else 'path'} is missing.")
        elif not (file := find(_as_path(row.file))):
            problems.append(_no_file(where, row.file))
        else:
            first, index = first_rows.setdefault(file, row), indices.get(row.label, -1)
            if indices.get(first.label, -1) != index:
                problems.append(f"{where}: {row.file} has another label on line {first.line}.")
            elif first is not row:
                repeats.append(row)
            found.append((file, index))
    if repeats:
        _logger.info(f"{path}, {_lines(repeats)}: an image is listed again, and counts again.")
    files, numbers = [file for file, _ in found], np.array([n for _, n in found], np.int64)
    source = source_of_files(path, files, numbers, spec, problems)
    return replace(source, groups=_groups(table, rows))


def _groups(table: Table, rows: Sequence[_Row]) -> Indices | None:
    columns = {table.heading(c): [row.cell(c) for row in table.rows] for c in table.group_columns()}
    if (groups := groups_from(columns, str(table.path))) is None:
        return None
    if (marks := table.split_column()) is not None:
        warn_of_separated_groups(groups, [row.cell(marks) for row in table.rows], str(table.path))
    return groups[np.isin([row.number for row in table.rows], [row.line for row in rows])]


def files_listed(path: Path, problems: list[str]) -> list[Path]:
    """The images of all rows, which need no labels. Those that are missing go to `problems`."""
    table, find = _read(path, fewest_columns=1), _finder(path.parent)
    column, files = table.path_column(), []
    for row in table.rows:
        if (given := row.cell(column)) and (file := find(_as_path(given))):
            files.append(file)
        else:
            problems.append(_no_file(f"{path}, line {row.number}", given))
    return files


def _as_path(cell: str) -> Path:
    return Path(cell.replace("\\", "/"))


def _no_file(where: str, cell: str) -> str:
    return f"{where}: there is no file {cell}. Paths start from the CSV file."


def _lines(rows: Sequence[_Row]) -> str:
    return f"{'line' if len(rows) == 1 else 'lines'} {listed(str(row.line) for row in rows)}"


def _rows(table: Table, split: Split) -> list[_Row]:
    lines, file, marks = table.rows, table.path_column(), table.split_column()
    if marks is not None:
        chosen = rows_to_use([line.cell(marks) for line in lines], split, str(table.path))
        lines = [lines[row] for row in chosen]
    columns = table.label_columns(lines)
    labels = table.labels(lines, columns)
    if len(columns) > 1:
        names = listed(map(table.heading, columns))
        _logger.info(f"{table.path} is read as one-hot, with the columns {names} as its classes.")
    if unused := table.unused_columns([file, marks, *columns, *table.group_columns()]):
        _logger.info(f"Left out of {table.path}, as not its paths or labels: {listed(unused)}.")
    return [
        _Row(line.number, line.cell(file), label) for line, label in zip(lines, labels, strict=True)
    ]


def _read(path: Path, fewest_columns: int = 2) -> Table:
    if path.suffix.lower() in _SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet, not a CSV file. {_HOW_TO_SAVE}")

    def rows_with_a_path(delimiter: str) -> int:
        first = islice(_split(path, content, delimiter), _LINES_TO_JUDGE_BY)
        return sum(
            len(one.cells) >= fewest_columns and any(map(is_picture, one.cells)) for one in first
        )

    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_TABLE_BYTES) + 1)
        _check_size(path, content)
        # The delimiter depends on the locale. The right one leaves the most paths in cells of
        # their own.
        delimiter = max(",;\t" if fewest_columns == 1 else "\t;,", key=rows_with_a_path)
        if not rows_with_a_path(delimiter):
            raise InputError(
                f"No row of {path} has an image's path{' and a label' * (fewest_columns > 1)}. "
                "Write each as in photos/1.jpg,cat, with the file's suffix."
            )
        return Table(path, list(_split(path, content, delimiter)))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. {_HOW_TO_SAVE}") from None
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}. {_HOW_TO_SAVE}") from None


def _check_size(path: Path, content: bytes) -> None:
    rows = max(content.count(b"\n"), content.count(b"\r"))
    cells = rows + max(map(content.count, (b",", b";", b"\t")))
    if len(content) > MAX_TABLE_BYTES or rows > MAX_TABLE_ROWS or cells > MAX_TABLE_CELLS:
        raise InputError(
            f"{path} is too large: a table may have {MAX_TABLE_ROWS:,} rows, {MAX_TABLE_CELLS:,} "
            f"cells and {MAX_TABLE_BYTES >> 20} MiB. Keep only the paths and labels, or give a "
            "folder of class folders. For a table of pixels, save an .npz file."
        )


def _split(path: Path, content: bytes, delimiter: str) -> Iterator[Line]:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if len(cells) > _MOST_COLUMNS:
            raise InputError(f"{path}, line {reader.line_num}: over {_MOST_COLUMNS:,} columns.")
        # Excel takes a first line such as sep=; for advice on the delimiter.
        is_advice = reader.line_num == 1 and re.fullmatch("sep=.", delimiter.join(cells))
        if any(cells := [cell.strip() for cell in cells]) and not is_advice:
            yield Line(reader.line_num, cells)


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
            parent = find(given.parent) if given.name and len(given.parts) < _DEEPEST_PATH else None
            matches = entries(parent).get(composed(given.name).casefold(), []) if parent else []
        except (OSError, ValueError):
            return None
        return matches[0] if len(matches) == 1 else None

    return find
