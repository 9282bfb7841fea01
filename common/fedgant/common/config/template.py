"""A config with every setting explained, for `fedgant init`."""

import textwrap
from collections.abc import Iterator, Mapping

from fedgant.common.config.loading import by_key
from fedgant.common.config.reference import as_yaml, entries
from fedgant.common.config.settings import Settings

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
