"""Reading JSON that somebody else has written, so that it means the same to every reader."""

import json
from collections import Counter
from typing import Any


class RepeatedKeyError(ValueError):
    """An object has a key twice. Some programs take the first value, and others the last."""


def parse_json(content: str | bytes) -> Any:
    """Parses JSON, and raises ValueError if it is malformed or an object has a key twice."""
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise RepeatedKeyError(f"it has the key {json.dumps(key):.100} twice")
    return found
