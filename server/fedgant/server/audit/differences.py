"""Where two JSON values differ, in words."""

import json
import math
from collections.abc import Iterator
from typing import Any

_TOLERANCE = 1e-9
"""Machines add floats up in different orders."""


def differences(
    stated: Any, found: Any, path: str = "", only_stated: bool = False
) -> Iterator[str]:
    """Words each difference. With `only_stated`, `found` may have more keys."""
    if isinstance(stated, dict) and isinstance(found, dict):
        for key in stated if only_stated else stated | found:
            inner = f"{path}.{key}".removeprefix(".")
            if key in stated and key in found:
                yield from differences(stated[key], found[key], inner, only_stated)
            else:
                yield f"{shown(inner)} {'has been added' if key in stated else 'is missing'}"
    elif isinstance(stated, list) and isinstance(found, list) and len(stated) == len(found):
        for index, (one, other) in enumerate(zip(stated, found, strict=True)):
            label = (
                other.get("name", other.get("round", index)) if isinstance(other, dict) else index
            )
            yield from differences(one, other, f"{path}[{label}]", only_stated)
    elif not _is_same(stated, found):
        yield f"{path} is {shown(stated)}, and the evidence gives {shown(found)}"


def _is_same(stated: Any, found: Any) -> bool:
    if isinstance(stated, float) and isinstance(found, float):
        return math.isclose(stated, found, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(stated == found)


def shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text:.97}..."
