"""The config reference and the template of `fedgant init`, from the settings' docstrings."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import yaml

from fedgant.common.config.loader import by_key
from fedgant.common.config.section import declared, section_of
from fedgant.common.config.settings import Settings

_HEADING = """\
# A fedgant config, which the coordinator alone needs. Every key has a default.
# To change a setting, remove the "# " before its key. `fedgant check` tries the result."""


@dataclass(frozen=True)
class Entry:
    """One setting, as the config reference lists it."""

    key: str
    default: str
    """As it is written in a config."""
    meaning: str


def entries() -> Iterator[Entry]:
    defaults = dict(by_key(Settings().model_dump(mode="json")))
    for key, field in declared(Settings):
        if not section_of(field):
            assert field.description, f"{key} needs a docstring"
            # A partition is given by its name.
            default = defaults[key] if key in defaults else defaults[f"{key}.name"]
            yield Entry(key, as_yaml(default), " ".join(field.description.split()))


def as_yaml(value: object) -> str:
    """Formats a value as YAML on one line."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=1 << 30)
    return text.strip()[1:-1]


def markdown_table() -> str:
    rows = (f"| `{entry.key}` | `{entry.default}` | {entry.meaning} |" for entry in entries())
    return "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows])


def commented_config(settings: Settings) -> str:
    """Makes the text of a config with every setting explained.

    Each setting that was not given is commented out, at its default.
    """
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
