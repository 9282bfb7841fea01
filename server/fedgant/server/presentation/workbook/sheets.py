"""Tables on worksheets. Text is only ever written as text, never as a formula or a link."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xlsxwriter import Workbook

from fedgant.common.text import printable

Cell = str | float | None

COUNT, PERCENT, DECIMAL = "#,##0", "0.0%", "0.000"
MOST_CELLS = 100_000
"""Of a sheet that has a column for each class or client."""
_LONGEST_TEXT = 32_000
_LINE_POINTS = 15
_MOST_LINES = 12
_HEADING = {"bold": True, "bg_color": "#dde9f3", "text_wrap": True}


@dataclass(frozen=True)
class Column:
    heading: str
    number_format: str | None = None
    """None for text."""
    width: int = 12


CLIENT = Column("Client", width=26)


class Sheet:
    """One table, under a row of headings."""

    def __init__(
        self, book: Workbook, name: str, columns: Sequence[Column], rows: Sequence[Sequence[Cell]]
    ) -> None:
        self.worksheet = book.add_worksheet(name)
        self.width, self.height = len(columns), len(rows)
        self._headings = [column.heading for column in columns]
        kinds = dict.fromkeys(column.number_format for column in columns)
        plain = {kind: book.add_format(_style(kind)) for kind in kinds}
        bold = {kind: book.add_format(_style(kind) | _HEADING) for kind in kinds}
        for place, column in enumerate(columns):
            self.worksheet.set_column(place, place, column.width)
        for number, row in enumerate([self._headings, *rows]):
            formats = plain if number else bold
            for place, (column, cell) in enumerate(zip(columns, row, strict=True)):
                self._write(number, place, cell, formats[column.number_format])
            # Not every spreadsheet makes a row as tall as its text.
            if (lines := max(map(_lines, row, columns))) > 1:
                self.worksheet.set_row(number, _LINE_POINTS * min(lines, _MOST_LINES))
        self.worksheet.freeze_panes(1, 1)
        self.worksheet.repeat_rows(0)
        self.worksheet.set_landscape()
        self.worksheet.set_paper(9)  # A4
        self.worksheet.fit_to_pages(1 if self.width <= 30 else 0, 0)

    def cells(self, heading: str, most: int | None = None) -> list[Any]:
        """Returns a column's range of cells, in the form that a chart takes."""
        place = self._headings.index(heading)
        return [self.worksheet.name, 1, place, min(self.height, most or self.height), place]

    def span(self, heading: str, rows: range) -> list[Any]:
        """Like `cells`, for some of the rows under the headings."""
        place = self._headings.index(heading)
        return [self.worksheet.name, rows.start + 1, place, rows.stop, place]

    def _write(self, row: int, column: int, cell: Cell, cell_format: Any) -> None:
        if isinstance(cell, str) and cell:
            self.worksheet.write_string(row, column, printable(cell[:_LONGEST_TEXT]), cell_format)
        elif isinstance(cell, int | float) and math.isfinite(cell):
            self.worksheet.write_number(row, column, cell, cell_format)


def _style(number_format: str | None) -> dict[str, Any]:
    if number_format:
        return {"num_format": number_format, "align": "right", "valign": "top"}
    return {"num_format": "@", "align": "left", "valign": "top", "indent": 1, "text_wrap": True}


def _lines(cell: Cell, column: Column) -> int:
    paragraphs = cell[: _MOST_LINES * column.width].splitlines() if isinstance(cell, str) else ()
    return sum(len(textwrap.wrap(paragraph, column.width - 2)) for paragraph in paragraphs)
