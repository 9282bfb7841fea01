"""The labels of a table's rows: in one column, or in a column of 0 and 1 for each class."""

import re
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import NDArray

from fedgant.common import logs
from fedgant.common.data.label_sets import LabelSets
from fedgant.common.data.labels import SET_THE_TASK, Labels, loose, match_names, match_text
from fedgant.common.data.table_columns import OFF, ON, Line, Table, is_label_heading, spelt
from fedgant.common.errors import InputError
from fedgant.common.text import listed

_logger = logs.get_logger(__name__)

_MARKS = {
    **dict.fromkeys((*ON, "yes", "present", "positive"), 1),
    **dict.fromkeys((*OFF, "no", "absent", "negative", "unlabeled", "na", "n/a", "nan"), 0),
    "uncertain": -1,
}
_ANSWER_HEADINGS = {"value", "present", "presence", "confidence"}


def single_labels(table: Table, rows: Sequence[Line], classes: Sequence[str]) -> Labels:
    """One label for each row. `classes` is empty while they are being inferred."""
    if patients := _patients_as_labels(table, rows, classes):
        return Labels(patients)
    if (column := _typed_column(table, classes)) is None and (columns := _one_hot(table, rows)):
        names = listed(map(table.heading, columns))
        _logger.info(f"{table.path} is read as one-hot, with the columns {names} as its classes.")
        _note_unused(table, columns)
        return Labels(_hot_names(table, rows, columns))
    column = table.label_column() if column is None else column
    _note_unused(table, [column])
    if column in table.typed:
        return _typed_sets(table, column, rows, classes).one_each(str(table.path))
    return Labels([row.cell(column) for row in rows])


def label_sets(table: Table, rows: Sequence[Line], classes: Sequence[str]) -> LabelSets:
    """Any number of labels for each row. `classes` is empty while they are being inferred."""
    if columns := _class_columns(table, classes):
        _note_unused(table, columns)
        marks = np.stack([_marks(table, rows, column) for column in columns], 1)
        names = _class_names([*map(table.heading, columns)])
        return LabelSets.of_columns(marks, names, str(table.path))
    if (column := _typed_column(table, classes)) is None:
        column = _column_of_cells(table)
    if column in table.typed:
        _note_unused(table, [column])
        return _typed_sets(table, column, rows, classes)
    # A long table may have rows for the classes that an image lacks too.
    answers = [c for c in table.free_columns if spelt(table.heading(c)) in _ANSWER_HEADINGS]
    answers = [c for c in answers if c != column and _has_marks(table, c)][:1]
    _note_unused(table, [column, *answers])
    is_yes = _marks(table, rows, answers[0]) == 1 if answers else np.ones(len(rows), bool)
    cells = [row.cell(column) if yes else "" for row, yes in zip(rows, is_yes, strict=True)]
    return LabelSets.of_cells(cells, classes)


def _patients_as_labels(table: Table, rows: Sequence[Line], classes: Sequence[str]) -> list[str]:
    """The ids in a table of nothing but paths and patients, unless the run has other classes."""
    if table.has_ids or table.free_columns or len(table.group_columns) != 1:
        return []
    ids = [row.cell(table.group_columns[0]) for row in rows]
    if classes and len(match_text(ids, classes)) < len({*ids}):
        return []
    _logger.warning(
        f"Warning: {table.path} has no labels but {table.shown(table.group_columns[0])}, so each "
        "patient is a class. Class names are shown to all who take part. If that is not meant, "
        "add a `label` column."
    )
    return ids


def _note_unused(table: Table, columns: list[int]) -> None:
    if unused := table.unused_columns(columns):
        _logger.info(f"Left out of {table.path}, as not its paths or labels: {listed(unused)}.")


def _typed_column(table: Table, classes: Sequence[str]) -> int | None:
    """Of several columns with class names, as CIFAR-100 has, the one that has the run's."""
    fitting = [
        column
        for column, typed in table.typed.items()
        if typed.names and len(match_names(typed.names, classes)) == len(typed.names)
    ]
    return fitting[0] if len(fitting) == 1 and not table.named_labels else None


def _typed_sets(
    table: Table, column: int, rows: Sequence[Line], classes: Sequence[str]
) -> LabelSets:
    typed = table.typed[column]
    values = [typed.values[row.number] for row in rows]
    return LabelSets.of_values(values, typed.names, classes, str(table.path))


def _one_hot(table: Table, rows: Sequence[Line]) -> list[int]:
    """The column of each class, if the table is one-hot."""
    named = table.named_labels
    columns = [column for column in table.free_columns if column not in table.typed]
    binary = {column for column in columns if _is_binary(table.values[column])}
    has_label = [spelt(table.heading(column)) for column in named].count("label") == 1
    if not table.header or has_label or len(binary) < 2 or not {*named} <= binary:
        return []
    # A lone `target` of 0 and 1 is the label, unless it is plainly one class of several.
    if len(named) == 1 and (len(binary) == 2 or any(len(_hot(row, binary)) != 1 for row in rows)):
        return []
    # Flags beside a `diagnosis` are no classes.
    if {*table.likely_labels} - binary and any(len(_hot(row, binary)) != 1 for row in rows):
        return []
    return sorted(binary)


def _hot_names(table: Table, rows: Sequence[Line], columns: list[int]) -> list[str]:
    names = dict(zip(columns, _class_names([*map(table.heading, columns)]), strict=True))
    labels = []
    for row in rows:
        if odd := [c for c in _filled(row, names) if loose(row.cell(c)) not in ON | OFF]:
            raise InputError(
                f"{table.place(row)}: {row.cell(odd[0])[:40]!r} is under {table.shown(odd[0])}, "
                f"where a one-hot table has 0 or 1. {SET_THE_TASK}"
            )
        if len(hot := _hot(row, names)) != 1:
            raise InputError(
                f"{table.path} has a column for each of {listed(names.values())}, but it is not "
                f"one-hot: {table.row_word} {row.number} has a 1 in {len(hot)} of them. "
                f"{SET_THE_TASK} Otherwise keep the rows with one class, remove columns that are "
                "no class, or name the one column to use `label`."
            )
        labels.append(names[hot[0]])
    return labels


def _is_binary(values: set[str]) -> bool:
    """Whether a column is of 0 and 1, but for perhaps one stray text such as NA."""
    spellings = {*map(loose, values)}
    odd = spellings - ON - OFF
    return not odd or (len(odd) == 1 < len(spellings) and not min(odd).isdecimal())


def _filled(row: Line, columns: Container[int]) -> list[int]:
    return [c for c, cell in enumerate(row.cells) if cell not in OFF and c in columns]


def _hot(row: Line, columns: Container[int]) -> list[int]:
    return [column for column in _filled(row, columns) if loose(row.cell(column)) in ON]


def _class_names(headings: list[str]) -> list[str]:
    """Drops the prefix from headings such as `label_cat`, which pandas gives one-hot columns."""
    prefixes, _, names = zip(*(heading.partition("_") for heading in headings), strict=True)
    is_prefixed = len({*prefixes}) == 1 and is_label_heading(prefixes[0]) and all(names)
    return list(names) if is_prefixed else headings


def _class_columns(table: Table, classes: Sequence[str]) -> list[int]:
    """The column of each class, if a multi-label table has those."""
    if not table.header:
        return []
    # A class that no image here has may be blank throughout.
    headed = {c: table.heading(c) for c in sorted([*table.free_columns, *table.blank_columns()])}
    found = match_names(headed.values(), classes)
    known = [column for column, heading in headed.items() if heading in found]
    if len(known) < 2 and any(not _has_marks(table, column) for column in _with_names(table)):
        return []
    if len(known) > 1 or (known and _has_marks(table, known[0])):
        return known
    # A stray cell must be an error, and not take its class away.
    marked = [c for c in table.free_columns if _has_marks(table, c, strays=1)]
    return marked if len(marked) > 1 else []


def _with_names(table: Table) -> list[int]:
    """The columns that seem to name an image's classes."""
    columns = table.free_columns
    with_bars = [c for c in columns if any("|" in value for value in table.values[c])]
    return table.likely_labels or with_bars


def _column_of_cells(table: Table) -> int:
    if len(found := _with_names(table)) == 1:
        return found[0]
    # The images of a site may all have no class.
    blank = [column for column in table.blank_columns() if is_label_heading(table.heading(column))]
    return blank[0] if blank and not found else table.label_column()


def _mark(cell: str) -> int | None:
    return -1 if re.fullmatch(r"-1([.,]0+)?", cell) else _MARKS.get(loose(cell))


def _has_marks(table: Table, column: int, strays: int = 0) -> bool:
    values = table.values.get(column, set())
    odd = [value for value in values if _mark(value) is None] if len(values) < 20 else values
    is_number = any(loose(value).isdecimal() for value in odd)
    return not odd or (len(odd) <= strays < len(values) and not is_number)


def _marks(table: Table, rows: Sequence[Line], column: int) -> NDArray[np.int8]:
    meaning = {cell: _mark(cell) for cell in ("", *table.values.get(column, ()))}
    if None in (marks := [meaning[row.cell(column)] for row in rows]):
        row = rows[marks.index(None)]
        raise InputError(
            f"{table.place(row)}: {row.cell(column)[:40]!r} is under {table.shown(column)}, where "
            "a column for a class has 1, 0 or nothing."
        )
    return np.array(marks, np.int8)
