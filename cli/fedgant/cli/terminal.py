"""Output. Users' text is printed as it is, never read as markup."""

import sys

from rich.console import Console

from fedgant.common.wording import printable

# A file or a pipe has no width, so nothing is wrapped or cut there.
console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000
)


def say(text: str = "", style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)
