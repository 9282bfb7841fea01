"""Reading a CSV file as spreadsheets save it, and finding its header and its column of images."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from pathlib import Path

from fedgant.common.data.image_files import is_picture
from fedgant.common.data.listed_files import FileFinder
from fedgant.common.data.table_columns import (
    Line,
    Table,
    columns_with_ids,
    columns_with_paths,
    is_known_heading,
)
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_TABLE_BYTES, MAX_TABLE_CELLS, MAX_TABLE_ROWS

SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_HOW_TO_SAVE = 'Save it as "CSV UTF-8".'
_LINES_TO_JUDGE_BY = 1000
_MOST_TITLES = 10
_MOST_COLUMNS = 20_000


def read_csv(path: Path, needs_labels: bool = True) -> Table:
    if path.suffix.lower() in SPREADSHEETS:
        raise InputError(f"{path} is a spreadsheet, not a CSV file. {_HOW_TO_SAVE}")
    finder = FileFinder(path)
    try:
        with path.open("rb") as file:
            content = file.read(min(path.stat().st_size, MAX_TABLE_BYTES) + 1)
        _check_size(path, content)
        # The delimiter depends on the locale. The right one leaves the most images in cells of
        # their own.
        starts = {
            delimiter: list(islice(_split(path, content, delimiter), _LINES_TO_JUDGE_BY))
            for delimiter in ("\t;," if needs_labels else ",;\t")
        }
        counts = {sign: _count(lines, is_picture, needs_labels) for sign, lines in starts.items()}
        if any(counts.values()):
            lines = list(_split(path, content, max(counts, key=counts.__getitem__)))
            return _with_paths(path, lines, finder)
        ranks = {
            sign: (_count(lines, finder.knows, needs_labels), _count(lines, bool, True))
            for sign, lines in starts.items()
        }
        lines = list(_split(path, content, max(ranks, key=ranks.__getitem__)))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. {_HOW_TO_SAVE}") from None
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}. {_HOW_TO_SAVE}") from None
    if table := _with_ids(path, lines, finder):
        return table
    raise InputError(
        f"No row of {path} has an image's path{' and a label' * needs_labels}, or the id of an "
        "image in its folder or one below. Write each as in photos/1.jpg,cat, with the file's "
        "suffix, or move the table next to the folder of images."
    )


def _count(lines: list[Line], is_image: Callable[[str], bool], needs_labels: bool) -> int:
    return sum(len(line.cells) > needs_labels and any(map(is_image, line.cells)) for line in lines)


def _with_paths(path: Path, lines: list[Line], finder: FileFinder) -> Table:
    lines = lines[_titles(lines, is_picture) :]
    header = [] if any(map(is_picture, lines[0].cells)) else lines.pop(0).cells
    return Table(path, header, lines, columns_with_paths(lines), finder)


def _with_ids(path: Path, lines: list[Line], finder: FileFinder) -> Table | None:
    """Reads a table that names its images without a suffix. None if it names none that exists."""
    lines = lines[_titles(lines[:_MOST_TITLES], finder.knows) :]
    if not (lines and (columns := columns_with_ids(lines[0].cells, lines, finder))):
        return None
    # A first row whose image is missing must not pass for a header.
    is_row = any(
        finder.knows(cell) or re.search(r"\d", cell) for cell in map(lines[0].cell, columns)
    )
    header = [] if is_row else lines.pop(0).cells
    return Table(path, header, lines, columns, finder, has_ids=True)


def _titles(lines: list[Line], is_image: Callable[[str], bool]) -> int:
    """Counts the title lines above the header. If no row is plainly the header, there are none."""
    above = takewhile(lambda line: not any(map(is_image, line.cells)), lines)
    headers = [
        place
        for place, line in enumerate(above)
        if len(line.cells) > 1 and any(map(is_known_heading, line.cells))
    ]
    return max(headers, default=0)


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
