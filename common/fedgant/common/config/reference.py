"""The config reference and the template of `fedgant init`, from the settings' docstrings."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import yaml

from fedgant.common.config.loader import by_key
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


_HEADING = """\
# A fedgant config, which the coordinator alone needs. Every key has a default.
# To change a setting, remove the "# " before its key. `fedgant check` tries the result."""


def commented_config(settings: Settings) -> str:
    """Each setting that was not given is commented out, at its default."""
    given = settings.model_dump(mode="json", exclude_unset=True)
    chosen = dict(by_key(given))
    if "partition" in given.get("data", {}):
        chosen["data.partition"] = given["data"]["partition"]
    return "\n".join([_HEADING, *_lines(chosen)]) + "\n"


def _lines(chosen: Mapping[str, object]) -> Iterator[str]:
    opened = set()
    for entry in entries():
        *sections, name = entry.key.split(".")
        yield ""
        if sections and (path := tuple(sections)) not in opened:
            opened.add(path)
            yield f"{'  ' * (len(sections) - 1)}{sections[-1]}:"
        indent = "  " * len(sections)
        margin = f"{indent}## "
        yield textwrap.fill(
            entry.meaning,
            96,
            initial_indent=margin,
            subsequent_indent=margin,
            break_on_hyphens=False,
        )
        if entry.key in chosen:
            yield f"{indent}{name}: {as_yaml(chosen[entry.key])}"
        else:
            yield f"{indent}# {name}: {entry.default}"
