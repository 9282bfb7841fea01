"""Output. Users' text is printed as it is, never read as markup."""

import logging
import sys
from collections.abc import Container, Iterable, Mapping
from typing import Any

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from fedgant.common.logs import LineHandler
from fedgant.common.text import printable

# A file, a pipe or a notebook gets plain lines, and nothing is wrapped or cut there.
_PLAIN: dict[str, Any] = {"width": 10_000, "force_jupyter": False, "force_interactive": False}
console = Console(
    markup=False, highlight=False, emoji=False, **({} if sys.stdout.isatty() else _PLAIN)
)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


class TerminalHandler(LineHandler):
    """Prints log records among a command's other output, above any live display.

    Errors go to stderr, so that a script which discards the output still shows them.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            print(self.format(record), file=sys.stderr)
        else:
            say(self.format(record), "yellow" if record.levelno >= logging.WARNING else None)


class StandardErrorHandler(LineHandler):
    """For a command whose standard output is often read by a program."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


TERMINAL = TerminalHandler()
STANDARD_ERROR = StandardErrorHandler()


def print_table(
    entries: Iterable[Mapping[str, str | None]], text_columns: Container[str], title: str = ""
) -> None:
    """Prints a table, without its empty columns. All but `text_columns` are aligned as figures."""
    rows = list(entries)
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        justify: JustifyMethod = "left" if heading in text_columns else "right"
        table.add_column(printable(heading), justify=justify, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(row[heading] or "-")) for heading in headings))
    say()
    if title:
        say(title)
    console.print(table)
