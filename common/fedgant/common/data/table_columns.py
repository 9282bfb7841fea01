"""Which column of a CSV file holds the paths, and which the labels."""

from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from fedgant.common.data.image_files import is_picture
from fedgant.common.errors import InputError
from fedgant.common.wording import listed

_PATH_HEADINGS = {"path", "file", "filename", "filepath", "image", "imagepath", "img"}
_LABEL_HEADINGS = {"label", "labels", "labelname", "class", "classname", "category", "target", "y"}


@dataclass(frozen=True)
class Line:
    number: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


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
    """Only a row that is plainly the header shows that those above it are no data."""
    above = takewhile(lambda line: not any(map(is_picture, line.cells)), lines)
    headers = [
        place
        for place, line in enumerate(above)
        if len(line.cells) > 1 and not _LABEL_HEADINGS.isdisjoint(map(_heading, line.cells))
    ]
    return lines[max(headers, default=0) :]


def _heading(cell: str) -> str:
    return "".join(filter(str.isalpha, cell.lower()))
