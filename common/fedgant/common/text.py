"""Text for people: counts, lists and durations, as they read in a sentence."""

import re
from collections.abc import Iterable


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
    """Replaces control characters but line breaks, since network text may hold terminal escapes."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def formula_safe(text: str) -> str:
    """For a CSV cell, which a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: object) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *([smhd]?)", str(text).strip().lower())
    if not match or float(match[1]) == 0:
        raise ValueError(f"{text!r} is not a duration; give seconds above 0, or 90s, 10m or 1h")
    return float(match[1]) * _SECONDS[match[2]]


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s".replace(".0", "")
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m")] if hours else [(minutes, "m"), (rest, "s")]
    return " ".join(f"{amount}{unit}" for amount, unit in parts if amount)
