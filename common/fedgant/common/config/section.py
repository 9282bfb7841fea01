"""The base of every group of settings, and the value types that several share."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.fields import FieldInfo

from fedgant.common.text import parse_duration

Seconds = Annotated[float, BeforeValidator(parse_duration)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]


def standard_spelling(word: object) -> object:
    return word.lower().replace("_", "-") if isinstance(word, str) else word


Keyword = BeforeValidator(standard_spelling)
"""Marks a setting that is one of a fixed set of words, which people write in any case."""

Words = Annotated[
    tuple[str, ...],
    BeforeValidator(
        lambda value: value.replace(",", " ").split() if isinstance(value, str) else value or ()
    ),
    Field(max_length=10_000),
]
"""A list that may also be written without brackets, or left empty."""


LOCAL_PATH = object()
"""Marks a setting that names a place on the coordinator's machine, which clients are not told."""
LocalPath = Annotated[str | None, LOCAL_PATH]


class Section(BaseModel):
    """The base of a group of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        # A heading whose keys are all commented out reads as null.
        return {} if value is None else value


def declared(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Each key in a section and the sections within it, dotted, with its declaration."""
    for name, field in section.model_fields.items():
        yield (key := prefix + (field.alias or name)), field
        if inner := section_of(field):
            yield from declared(inner, f"{key}.")


def section_of(field: FieldInfo) -> type[Section] | None:
    """The section that a key is the heading of, if it is one."""
    kind = field.annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None
