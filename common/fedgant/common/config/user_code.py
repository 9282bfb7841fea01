"""How a config names code: a built-in model, or the user's own module:function.

It is apart from `models/` so that the settings load without torch.
"""

import difflib
import importlib
import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path

FUNCTION_NAME = re.compile(r"\w+(\.\w+)*:\w+")
OWN_MODELS = ("cnn", "group-norm-cnn")
"""The built-in models that are not torchvision's."""


def is_factory_path(path: Path | str) -> bool:
    """Whether `path` is MODULE:FUNCTION. It is not if a file or folder of that name exists."""
    return bool(FUNCTION_NAME.fullmatch(str(path))) and not Path(path).exists()


def load_function(name: str) -> Callable[..., object]:
    """Imports the function that MODULE:FUNCTION names, looking in the working directory too.

    The user's module runs here, and may raise anything.
    """
    module_name, _, function_name = name.partition(":")
    # Last on the path, so that a stray file in the working directory cannot hide a library.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    _prefer_own(module_name.partition(".")[0])
    function: Callable[..., object] = getattr(importlib.import_module(module_name), function_name)
    return function


def _prefer_own(package: str) -> None:
    """Opacus installs packages of these two names, which would hide the user's folders."""
    if package not in ("benchmarks", "examples") or package in sys.modules:
        return
    if spec := importlib.machinery.PathFinder.find_spec(package, [str(Path.cwd())]):
        sys.modules[package] = module = importlib.util.module_from_spec(spec)
        assert spec.loader
        spec.loader.exec_module(module)


ModelSource = str | Callable[..., object]
"""A name or, from Python, a torch module or the function that makes one."""


def model_name(source: ModelSource) -> str:
    """The name under which a run's settings record a model."""
    if isinstance(source, str):
        return source
    named = source if hasattr(source, "__name__") else type(source)
    return re.sub(r"[^\w.:]", "", f"{named.__module__}:{named.__name__}")


def is_factory(name: str) -> bool:
    """Whether `name` is the user's own module:function."""
    return ":" in name


def check_model_name(name: str) -> str:
    """Returns a model's name in its standard spelling. Raises ValueError if it is not valid."""
    if is_factory(name):
        if not FUNCTION_NAME.fullmatch(name) or ".py:" in name:
            raise ValueError(f"{name!r} is not module:function, as in my_model:build")
        return name
    if (name := name.lower()) in OWN_MODELS:
        return name
    import torchvision

    known = [*OWN_MODELS, *torchvision.models.list_models(torchvision.models)]
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        advice = "use cnn, a torchvision classifier such as resnet18, or module:function"
        hint = f"did you mean {close[0]}?" if close else advice
        raise ValueError(f"there is no model {name!r}; {hint}")
    return name
