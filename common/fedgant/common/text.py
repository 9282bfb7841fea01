"""Text for people: counts, lists and durations, as they read in a sentence."""

import itertools
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(items: Iterable[str], most: int = 5) -> str:
    names = list(items)
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def rounds_named(numbers: Iterable[int], most: int = 12) -> str:
    """As in `rounds 2, 4 to 9 and 12`. Past `most` such parts, the other rounds are counted."""
    ordered, parts = sorted(numbers), list[list[int]]()
    for _, run in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        in_a_row = [number for _, number in run]
        parts += [in_a_row] if len(in_a_row) > 2 else [[number] for number in in_a_row]
    words = [f"{part[0]} to {part[-1]}" if part[1:] else str(part[0]) for part in parts[:most]]
    if left := sum(map(len, parts[most:])):
        words.append(f"{left:,} more")
    return f"{'round' if len(ordered) == 1 else 'rounds'} {listed(words, most + 1)}"


def money(*amounts: str | Decimal, currency: str | None = None) -> str:
    """One amount or a range, as in `900.00 to 1,200.00 EUR`."""
    # An amount from the network may be any text.
    figures = " to ".join(
        f"{Decimal(text):,.2f}" if re.fullmatch(r"\d{1,30}(\.\d{1,2})?", text) else text
        for text in dict.fromkeys(map(str, amounts))
    )
    return f"{figures} {currency}" if currency and figures else figures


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


def utc(moment: float) -> str:
    """A Unix time as in 2027-01-04T10:15:00Z."""
    latest = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
    return datetime.fromtimestamp(min(moment, latest), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s".replace(".0", "")
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m")] if hours else [(minutes, "m"), (rest, "s")]
    return " ".join(f"{amount}{unit}" for amount, unit in parts if amount)
