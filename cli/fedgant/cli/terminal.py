"""Output. Users' text is printed as it is, never read as markup."""

import sys

from rich.console import Console

# A file or a pipe has no width, so nothing is wrapped or cut there.
console = Console(
    markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000
)


def say(text: str = "", style: str | None = None) -> None:
    console.print(text, style=style, soft_wrap=True)
