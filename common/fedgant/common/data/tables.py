"""A table that lists images and their labels, from a CSV or a Parquet file."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedgant.common import logs
from fedgant.common.config.data import TaskName
from fedgant.common.data.csv_files import SPREADSHEETS, read_csv
from fedgant.common.data.dicom import is_dicom, patients_of
from fedgant.common.data.group_names import groups_from, warn_of_separated_groups
from fedgant.common.data.image_files import source_of_files
from fedgant.common.data.images import Indices, Source, Split, group_numbers
from fedgant.common.data.labels import SET_THE_TASK, Vocabulary, class_advice, match_text
from fedgant.common.data.splits import part_named, rows_to_use
from fedgant.common.data.table_columns import Line, Table
from fedgant.common.data.table_labels import label_sets, single_labels
from fedgant.common.errors import DataError
from fedgant.common.plan import ImageSpec
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *SPREADSHEETS)
_MOST_PROBLEMS = 10_000


def table_vocabulary(table: Table, task: TaskName) -> Vocabulary:
    is_held_out = (marks := _marks(table)) and "train" not in map(part_named, {*marks})
    rows = rows_of(table, "test" if is_held_out else "train")
    return (label_sets if task == "multi-label" else single_labels)(table, rows, ()).vocabulary()


def open_table(table: Table, spec: ImageSpec, split: Split) -> Source:
    """Opens a table whose images are files of their own."""
    rows, problems = rows_of(table, split), list[str]()
    labels = labels_of(table, rows, spec, problems)
    files = _files(table, rows, problems)
    places: dict[Path, list[int]] = {}
    for place, file in enumerate(files):
        if file:
            places.setdefault(file, []).append(place)
    repeated = [its_places for its_places in places.values() if len(its_places) > 1]
    if spec.is_multi_label:
        # A long table has a row for each of an image's classes.
        for its_places in repeated:
            labels[its_places[0]] = labels[its_places].max(0)
        kept = [its_places[0] for its_places in places.values()]
    else:
        _check_repeats(table, rows, labels, repeated, problems)
        kept = [place for place, file in enumerate(files) if file]
    found = [file for place in kept if (file := files[place])]
    source = source_of_files(table.path, found, labels[kept], spec, problems)
    rows = [rows[place] for place in kept]
    groups = groups_of(table, rows)
    return replace(source, groups=_patients(table, rows, found) if groups is None else groups)


def files_listed(path: Path, problems: list[str]) -> list[Path]:
    """The images of all rows, which need no labels. Those that are missing go to `problems`."""
    return files_of(read_csv(path, needs_labels=False), problems)


def files_of(table: Table, problems: list[str]) -> list[Path]:
    return [file for file in _files(table, table.rows, problems) if file]


def rows_of(table: Table, split: Split) -> list[Line]:
    if not (marks := _marks(table)):
        return table.rows
    return [table.rows[row] for row in rows_to_use(marks, split, str(table.path))]


def labels_of(table: Table, rows: list[Line], spec: ImageSpec, problems: list[str]) -> Indices:
    """The labels as a run takes them. A wrong single label is -1, and goes to `problems`."""
    where, classes = str(table.path), spec.classes
    if spec.is_multi_label:
        return label_sets(table, rows, classes).matrix(classes, where)
    labels = single_labels(table, rows, classes)
    if not isinstance(texts := labels.values, list):
        return labels.indices(classes, where)
    names = {*texts} - {""}
    indices = match_text(names, classes)
    for name in sorted({*texts} - {*indices})[:50]:
        place = table.place(*(row for row, text in zip(rows, texts, strict=True) if text == name))
        problems.append(
            f"{place}: {name!r} is not a class of this run. {class_advice(names, classes)}"
            if name
            else f"{place}: the label is missing."
        )
    return np.array([indices.get(text, -1) for text in texts], np.int64)


def groups_of(table: Table, rows: Sequence[Line]) -> Indices | None:
    columns = {table.heading(c): [row.cell(c) for row in table.rows] for c in table.group_columns}
    if (groups := groups_from(columns, str(table.path))) is None:
        return None
    if marks := _marks(table):
        warn_of_separated_groups(groups, marks, str(table.path))
    return groups[np.isin([row.number for row in table.rows], [row.number for row in rows])]


def _patients(table: Table, rows: Sequence[Line], files: list[Path]) -> Indices | None:
    """The groups that DICOM files state. The other splits' are read too, to compare with."""
    if not any(map(is_dicom, files)):
        return None
    if (column := table.split_column) is None:
        return group_numbers(patients_of(files))
    own = part_named(rows[0].cell(column))
    rest = [row for row in table.rows if part_named(row.cell(column)) not in (own, "unused")]
    with logs.sent_to():
        found = zip(rest, _candidates(table, rest), strict=True)
    others = {one[0]: row for row, one in found if len(one) == 1}
    groups = group_numbers(patients_of([*files, *others]))
    marks = [row.cell(column) for row in (*rows, *others.values())]
    warn_of_separated_groups(groups, marks, str(table.path))
    return None if groups is None else groups[: len(files)]


def _marks(table: Table) -> list[str]:
    column = table.split_column
    return [] if column is None else [row.cell(column) for row in table.rows]


def _candidates(table: Table, rows: Sequence[Line]) -> list[list[Path]]:
    marks = ["" if table.split_column is None else row.cell(table.split_column) for row in rows]
    parts = {mark: part_named(mark) for mark in {*marks}}
    cells = [row.cell(table.path_column) for row in rows]
    return table.finder.find(cells, [parts[mark] for mark in marks])


def _files(table: Table, rows: Sequence[Line], problems: list[str]) -> list[Path | None]:
    candidates = _candidates(table, rows)
    for row, found in zip(rows, candidates, strict=True):
        if len(problems) >= _MOST_PROBLEMS:
            raise DataError([f"{table.place(row)} and the rest were not checked.", *problems])
        if len(found) != 1:
            problems.append(f"{table.place(row)}: {_no_single_file(table, row, found)}")
    return [found[0] if len(found) == 1 else None for found in candidates]


def _no_single_file(table: Table, row: Line, found: list[Path]) -> str:
    if not (cell := row.cell(table.path_column)):
        return "the path is missing."
    if not found:
        name = f"with its {table.shown(table.path_column)}" if _is_private(table) else cell
        return f"there is no file {name}. Paths start from the table's folder, or from one in it."
    files = (str(file.with_stem("*") if _is_private(table) else file) for file in found)
    return (
        f"{_image_shown(table, row)} could be any of {listed(files)}. Write the whole path in the "
        "table, or keep one file of that name below the table's folder."
    )


def _is_private(table: Table) -> bool:
    """Whether the images are named by their patients' ids, which no message shows."""
    return table.path_column in table.group_columns


def _image_shown(table: Table, row: Line) -> str:
    return "its image" if _is_private(table) else row.cell(table.path_column)


def _check_repeats(
    table: Table, rows: list[Line], labels: Indices, repeated: list[list[int]], problems: list[str]
) -> None:
    again = []
    for first, *rest in repeated:
        for place in rest:
            if labels[place] == labels[first]:
                again.append(place)
            elif min(labels[place], labels[first]) >= 0 and len(problems) < _MOST_PROBLEMS:
                problems.append(
                    f"{table.place(rows[place])}: {_image_shown(table, rows[place])} has "
                    f"another label on {table.row_word} {rows[first].number}. {SET_THE_TASK}"
                )
    if again:
        where = table.place(*(rows[place] for place in sorted(again)))
        _logger.info(f"{where}: an image is listed again, and counts again.")
