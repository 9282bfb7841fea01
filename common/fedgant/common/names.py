"""Client names: any printable text of bounded length, which a reader can tell from the others."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator

from fedgant.common.errors import InputError
from fedgant.common.limits import MAX_CLIENTS, MAX_NAME_LENGTH

FINGERPRINT = r"[a-p]{5}(?:-[a-p]{5}){7}"
"""What a run's signing key is named by."""
# Printable to Python, and blank on a page: joiners, fillers and variation selectors.
_INVISIBLE = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_AS_LATIN = str.maketrans(
    "\u0410\u0412\u0415\u041a\u041c\u041d\u041e\u0420\u0421\u0422\u0423\u0425\u0405\u0406\u0408"
    "\u0391\u0392\u0395\u0396\u0397\u0399\u039a\u039c\u039d\u039f\u03a1\u03a4\u03a5\u03a7"
    "\u2010\u2012\u2013\u2014\u2212\u2018\u2019\u02bc",
    "ABEKMHOPCTYXSIJABEZHIKMNOPTYX-----'''",
)
"""The Cyrillic and Greek capitals that have a Latin twin, and the dashes and apostrophes."""


def is_name(name: str) -> bool:
    return len(name) <= MAX_NAME_LENGTH and name.isprintable() and bool(name.strip())


def check_name(name: str) -> None:
    if not is_name(name):
        raise InputError(
            f"A client's name must be 1 to {MAX_NAME_LENGTH} printable characters, "
            f"and {name[: MAX_NAME_LENGTH + 1]!r} is not. Choose another."
        )


def check_fingerprint(text: str | None, flag: str) -> None:
    if text is not None and not re.fullmatch(FINGERPRINT, text):
        raise InputError(
            f"{flag} is {text!r:.100}, which is no fingerprint. Give the eight groups of five "
            "letters, with their hyphens, that the coordinator prints when it starts."
        )


@functools.lru_cache(MAX_CLIENTS)
def _appearance(name: str) -> str:
    """What is left of a name without its case, its spacing and its choice of like characters."""
    visible = _INVISIBLE.sub("", unicodedata.normalize("NFKD", name))
    return " ".join(visible.upper().translate(_AS_LATIN).split())


def confusion(name: str, others: Iterable[str]) -> str | None:
    """Says which other name a reader would take this one for, if there is one."""
    for other in others:
        if other != name and _appearance(other) == _appearance(name):
            return (
                f"The name {name!a} looks like {other!a}, which this run already has, and a "
                "report could not tell the two apart. If they are the same client, give that name "
                "exactly, and otherwise choose another."
            )
    return None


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
    return next(name for name in _candidates(hint) if name not in taken)


def distinct_name(hint: str, taken: Iterable[str]) -> str:
    """A name from `hint` that does not even look like one that is taken."""
    appearances = set(map(_appearance, taken))
    return next(name for name in _candidates(hint) if _appearance(name) not in appearances)


def _candidates(hint: str) -> Iterator[str]:
    stem = "".join(filter(str.isprintable, hint[: MAX_NAME_LENGTH - 10])).strip() or "client"
    return itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))
