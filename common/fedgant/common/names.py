"""Client names: any printable text of bounded length."""

import functools
import itertools
import re
from collections.abc import Container

from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_CLIENTS, MAX_NAME_LENGTH


def is_name(name: str) -> bool:
    return len(name) <= MAX_NAME_LENGTH and name.isprintable() and bool(name.strip())


def check_name(name: str) -> None:
    if not is_name(name):
        raise InputError(
            f"A client's name must be 1 to {MAX_NAME_LENGTH} printable characters, "
            f"and {name[: MAX_NAME_LENGTH + 1]!r} is not. Choose another."
        )


@functools.lru_cache(MAX_CLIENTS)
def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key for display, which puts shard-2 before shard-10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def file_stem(text: str) -> str:
    """Reduces a name or a run id, which may be any text, to a part that is safe in a path."""
    return re.sub(r"[^A-Za-z0-9]+", "-", text)[:32].strip("-")


def shard_name(shard: int) -> str:
    return f"shard-{shard + 1}"


def unused_name(hint: str, taken: Container[str]) -> str:
    stem = "".join(filter(str.isprintable, hint[: MAX_NAME_LENGTH - 10])).strip() or "client"
    candidates = itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
    return next(name for name in candidates if name not in taken)
