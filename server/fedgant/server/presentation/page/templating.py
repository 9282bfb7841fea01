"""The templates and their filters, which the report and the dashboard share."""

import functools
import json
from decimal import Decimal

import jinja2

from fedgant.common.text import counted, printable, rounds_named


@functools.cache
def templates(*packages: str) -> jinja2.Environment:
    """The report's templates, and those of any other `packages` that build on them."""
    loaders = map(jinja2.PackageLoader, ("fedgant.server.presentation.page", *packages))
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(list(loaders)),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "text": _text,
        "figure": _figure,
        "money": lambda amount: _text(f"{Decimal(amount):,}"),
        "part": lambda value, whole=1: f"{100 * min(max(value / whole, 0), 1):.2f}%",
        "setting": lambda value: _text(
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        ),
        "counted": counted,
        "rounds": rounds_named,
        "or_dash": lambda shown: _text(shown, 40) or "\N{EN DASH}",
    }
    return environment


def _text(text: str, most: int = 100) -> str:
    return printable(text if len(text) <= most else f"{text[: most - 1]}…")


def _figure(value: float | None, spec: str) -> str:
    return "\N{EN DASH}" if value is None else _text(format(value, spec), 20)
