"""Finding a function that the user names as module:function."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path

FUNCTION_NAME = re.compile(r"\w+(\.\w+)*:\w+")


def is_factory_path(path: Path | str) -> bool:
    """Whether `path` is MODULE:FUNCTION. A file or folder of that name wins."""
    return bool(FUNCTION_NAME.fullmatch(str(path))) and not Path(path).exists()


def load_function(name: str) -> Callable[..., object]:
    """From the working directory. The user's module runs here, and may raise anything."""
    module_name, _, function_name = name.partition(":")
    # Last on the path, so that a stray file in the working directory cannot hide a library.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    function: Callable[..., object] = getattr(importlib.import_module(module_name), function_name)
    return function
