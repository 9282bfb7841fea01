"""Durations as people type and read them."""

import re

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
