"""The ways to name a model. Kept apart from models.py so that settings load without torch."""

import difflib
import re
from collections.abc import Callable

from fedgant.common.user_code import FUNCTION_NAME

ModelSource = str | Callable[..., object]
"""A name or, from Python, a torch module or the function that makes one."""


def model_name(source: ModelSource) -> str:
    """What a run's settings call it."""
    if isinstance(source, str):
        return source
    named = source if hasattr(source, "__name__") else type(source)
    return re.sub(r"[^\w.:]", "", f"{named.__module__}:{named.__name__}")


def is_factory(name: str) -> bool:
    """Whether `name` is the user's own module:function."""
    return ":" in name


def check_model_name(name: str) -> str:
    """The name in its standard spelling, or a ValueError."""
    if is_factory(name):
        if not FUNCTION_NAME.fullmatch(name) or ".py:" in name:
            raise ValueError(f"{name!r} is not module:function, as in my_model:build")
        return name
    if (name := name.lower()) == "cnn":
        return name
    import torchvision

    known = ["cnn", *torchvision.models.list_models(torchvision.models)]
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        advice = "use cnn, a torchvision classifier such as resnet18, or module:function"
        hint = f"did you mean {close[0]}?" if close else advice
        raise ValueError(f"there is no model {name!r}; {hint}")
    return name
