"""`fedgant init`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from fedgant.cli.output.suggestions import as_argument
from fedgant.cli.output.terminal import say
from fedgant.common.config.data import DEFAULT_SHAPE
from fedgant.common.config.loader import load_settings
from fedgant.common.config.reference import commented_config
from fedgant.common.errors import InputError
from fedgant.common.text import listed


def write_config(path: Path, sites: Sequence[Path], assignments: Sequence[str]) -> None:
    if path.exists():
        raise InputError(f"{path} already exists, and is left as it is. Name another file.")
    found: dict[str, object] = {}
    if sites:
        from fedgant.common.data.own import infer_classes

        classes = infer_classes(sites, load_settings(None, assignments).data.task)
        say(f"The classes are {listed(classes, most=20)}.")
        found = {"data.classes": classes, "data.shape": list(DEFAULT_SHAPE)}
        # One site's data says nothing about how many others there are.
        found |= {"federation.clients": len(sites)} if len(sites) > 1 else {}
    text = commented_config(load_settings(None, assignments, found))
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
    data = [word for site in sites for word in ("--data", as_argument(site))]
    check = shlex.join(["fedgant", "check", as_argument(path), *data])
    say(f"Wrote {path}. Edit it, and then try it with: {check}")
