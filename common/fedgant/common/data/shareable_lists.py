"""Reading a list of file names or patient ids, as Notepad or a spreadsheet saves it."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Literal

from fedgant.common.config.user_code import is_factory_path
from fedgant.common.data import dicom
from fedgant.common.data.csv_files import SPREADSHEETS
from fedgant.common.data.group_names import group_headings, is_rounded
from fedgant.common.data.image_files import is_picture
from fedgant.common.data.labels import loose
from fedgant.common.data.parquet import is_parquet
from fedgant.common.data.table_columns import Line, is_image_heading, may_be_label_heading
from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_TABLE_BYTES

Kind = Literal["files", "patients", "either"]

_MOST_TITLES = 10
_CONSENT = re.compile(r"(has|is)?(consent(ed|given)?|shareable)")
_REFUSAL = "withdr|refus|revok|declin|denie|exclu|opt(ed)?.?out"
_LIKE_CONSENT = re.compile(f"consent|share|opt(ed)?in|permi|allow|approv|{_REFUSAL}")
_YES = {"yes", "y", "true", "1", "x", "ja", "oui", "si", "sí", "wahr", "vrai"}
_NO = {"no", "n", "false", "nein", "nee", "non", "falsch", "faux"}
_ONLY_THOSE = "Save a list that has only the entries with consent, one a line."


@dataclass(frozen=True)
class Entries:
    kind: Kind
    """What its heading says that they are."""
    by_line: dict[int, str]


def is_list(path: Path) -> bool:
    """Whether this names images, and does not hold them."""
    if is_factory_path(path) or not path.is_file() or path.suffix.lower() == ".npz":
        return False
    return not (is_parquet(path) or is_picture(path.name) or dicom.is_dicom(path))


def read_entries(path: Path, classes: Sequence[str]) -> Entries:
    lines = _lines(path)
    titles = takewhile(lambda line: not any(map(is_picture, line.cells)), lines[:_MOST_TITLES])
    top = next((place for place, line in enumerate(titles) if _is_header(line)), None)
    header, rows = ([], lines) if top is None else (lines[top].cells, lines[top + 1 :])
    column, kind = _column(path, header, rows)
    others = {*range(max((len(row.cells) for row in rows), default=0))} - {column}
    headings = {other: "".join(header[other : other + 1]) for other in sorted(others)}
    answers = [other for other in headings if _CONSENT.fullmatch(_letters(headings[other]))]
    for other in (other for other in headings if other not in answers):
        _check_harmless(path, headings[other], other, rows, classes, bool(answers))
    # A register may have a later row that takes consent back.
    refused = {
        loose(row.cell(column))
        for other in answers
        for row in _without_consent(path, headings[other], other, rows)
    }
    rows = [row for row in rows if loose(row.cell(column)) not in refused]
    if rounded := [row.number for row in rows if is_rounded(row.cell(column))]:
        raise InputError(
            f"In {path}, a spreadsheet has rounded the id in line {rounded[0]}, as in 1.23457E+11, "
            "so it could be another patient's. Export the list again, with that column as text."
        )
    return Entries(kind, {row.number: row.cell(column) for row in rows if row.cell(column)})


def _is_header(line: Line) -> bool:
    # image_1 is an entry.
    words = [cell for cell in line.cells if not re.search(r"\d", cell)]
    has_consent = any(_CONSENT.fullmatch(_letters(word)) for word in words)
    return has_consent or any(map(is_image_heading, words)) or bool(group_headings(words))


def _column(path: Path, header: list[str], rows: list[Line]) -> tuple[int, Kind]:
    """Only one is read, since a label or an age could pass for an id."""
    if named := [column for column, heading in enumerate(header) if is_image_heading(heading)]:
        return named[0], "files"
    if headings := group_headings(header):
        return header.index(headings[0]), "patients"
    filled = {column for row in rows for column, cell in enumerate(row.cells) if cell}
    if len(filled) > 1:
        filled = {c for c in filled if 2 * sum(is_picture(r.cell(c)) for r in rows) > len(rows) - 2}
        if len(filled) != 1:
            raise InputError(
                f"{path} has several columns, and it is not clear which lists the shareable "
                "images. Put one entry on each line, or head that column `file` or `patient_id`."
            )
    return min(filled, default=0), "either"


def _letters(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _without_consent(path: Path, heading: str, column: int, rows: list[Line]) -> list[Line]:
    known = {*_YES, *_NO, "0", ""}
    if unknown := [row.number for row in rows if row.cell(column).lower() not in known]:
        raise InputError(
            f"In {path}, `{heading}` is neither yes nor no in line {unknown[0]}. {_ONLY_THOSE}"
        )
    return [row for row in rows if row.cell(column).lower() not in _YES]


def _check_harmless(
    path: Path,
    heading: str,
    column: int,
    rows: list[Line],
    classes: Sequence[str],
    has_consent: bool,
) -> None:
    """Without a column of consent, any column that is not understood could be the one."""
    cells = {row.cell(column).lower() for row in rows} - {""}
    is_known = (
        may_be_label_heading(heading) or is_image_heading(heading) or group_headings([heading])
    )
    says_no = cells & _NO or {"0"} <= cells <= {"0", "1"} or re.search(_REFUSAL, " ".join(cells))
    are_labels = {*map(loose, cells)} <= {*map(loose, classes)} and not (says_no or heading)
    is_doubtful = says_no or _LIKE_CONSENT.search(_letters(heading)) or not has_consent
    if cells and is_doubtful and not (is_known or are_labels):
        raise InputError(
            f"In {path}, {f'`{heading}`' if heading else f'column {column + 1}'} may say who has "
            f"not consented, and it is not clear how to read it. {_ONLY_THOSE} Or head a column of "
            "yes and no `consent`."
        )


def _lines(path: Path) -> list[Line]:
    if path.suffix.lower() in SPREADSHEETS:
        raise InputError(f'{path} is a spreadsheet, not a list. Save it as "CSV UTF-8".')
    try:
        with path.open("rb") as file:
            text = _decoded(file.read(min(path.stat().st_size, MAX_TABLE_BYTES) + 1))
        if "\0" in text or path.stat().st_size > MAX_TABLE_BYTES:
            raise csv.Error("it is too large, or not text")
        ways = [_split(text, delimiter) for delimiter in "\t;,"]
    except (OSError, UnicodeError, csv.Error) as error:
        raise InputError(f'Cannot read {path}: {error}. Save it as "CSV UTF-8".') from None
    # A comma in a few file names is no delimiter, and the first way leaves it alone.
    divided = [sum(len(line.cells) > 1 for line in lines) for lines in ways]
    most = max(divided)
    return ways[divided.index(most) if 2 * most > len(ways[0]) else 0]


def _decoded(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252")


def _split(text: str, delimiter: str) -> list[Line]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter)
    lines = (Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [line for line in lines if any(line.cells) and not line.cells[0].startswith("sep=")]
