"""Text for people: counts and lists as they read in a sentence."""

import re
from collections.abc import Callable, Iterable

Say = Callable[[str], None]
"""Tells the user one line."""


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[str], most: int = 5) -> str:
    names = list(items)
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def dimensions(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "a scalar"


def figure(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


def printable(text: str) -> str:
    """Text from the network may hold terminal escapes. Line breaks stay."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)
