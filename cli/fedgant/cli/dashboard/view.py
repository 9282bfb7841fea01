"""What a reader has chosen to see, which is kept in the page's address."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Generic, Self, TypeVar
from urllib.parse import urlencode

Item = TypeVar("Item")


@dataclass(frozen=True)
class View:
    """A value that fits nothing in the run, as in an old bookmark, is passed over."""

    client: str = ""
    """The one whose curves stand out."""
    find: str = ""
    state: str = ""
    sort: str = ""
    """A column of the clients' table, after a minus for the highest first."""
    page: int = 0
    """Of the clients. It counts from 0, as that of the `shares` does."""
    shares: int = 0
    until: int = 0
    """The last round in the table, which then stays put as rounds are added. 0 is the latest."""
    round: int = 0
    """The one that is shown in full."""

    @classmethod
    def of(cls, query: Mapping[str, str]) -> Self:
        chosen: dict[str, Any] = {}
        for field in fields(cls):
            text = query.get(field.name, "")
            if field.type is str:
                chosen[field.name] = text
            elif text.isdecimal():
                chosen[field.name] = int(text)
        return cls(**chosen)

    def choices(self, **changes: Any) -> dict[str, object]:
        return {key: value for key, value in asdict(replace(self, **changes)).items() if value}

    def link(self, **changes: Any) -> str:
        return f"?{urlencode(self.choices(**changes))}"


@dataclass(frozen=True)
class Page(Generic[Item]):
    """A part of a long list."""

    items: Sequence[Item]
    number: int
    start: int
    total: int

    @classmethod
    def of(cls, items: Sequence[Item], number: int, size: int) -> "Page[Item]":
        number = min(number, max(len(items) - 1, 0) // size)
        return cls(items[number * size : (number + 1) * size], number, number * size, len(items))

    @property
    def end(self) -> int:
        return self.start + len(self.items)
