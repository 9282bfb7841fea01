"""Each setting with its default and its meaning, read from where it is declared."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import yaml

from fedgant.common.config.section import Section
from fedgant.common.config.settings import Settings


@dataclass(frozen=True)
class Entry:
    key: str
    default: str
    """As it is written in a config."""
    meaning: str


def entries(section: type[Section] = Settings, prefix: str = "") -> Iterator[Entry]:
    meanings, defaults = _docstrings(section), section().model_dump(mode="json")
    for name, field in section.model_fields.items():
        key = field.alias or name
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from entries(field.annotation, f"{prefix}{key}.")
        else:
            default = defaults[key]["name"] if key == "partition" else defaults[key]
            yield Entry(prefix + key, as_yaml(default), meanings[name])


def as_yaml(value: object) -> str:
    """On one line."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30)
    return text.strip()[1:-1]


def markdown_table() -> str:
    rows = (f"| `{entry.key}` | `{entry.default}` | {entry.meaning} |" for entry in entries())
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def _docstrings(section: type[Section]) -> dict[str, str]:
    # pydantic can do this, but would then do it at the start of every command.
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    found = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = " ".join(text.split())
    return found
