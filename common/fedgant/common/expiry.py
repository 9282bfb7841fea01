"""When an invite expires: reading --expires, and the words that both sides use for it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal, Self

from fedgant.common.errors import InputError
from fedgant.common.text import parse_duration

NEVER = "never"

_WARNING = timedelta(days=3)
"""Long enough to span a weekend."""
_LAST_SECOND = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC).timestamp()
_FORMS = (
    "Give a duration such as 30d or 12h, a day such as 2031-03-01 (which ends at midnight UTC), a "
    f"time with its zone such as 2031-03-01T18:00+01:00 or 2031-03-01T17:00Z, or {NEVER}."
)


@dataclass(frozen=True)
class Expiry:
    """The moment at which an invite stops working, and how near that is."""

    at: datetime
    stage: Literal["far", "near", "past"]

    @classmethod
    def of(cls, at: datetime) -> Self:
        left = at - datetime.now(UTC)
        return cls(at, "past" if left <= timedelta() else "near" if left <= _WARNING else "far")

    @classmethod
    def from_unix(cls, seconds: int) -> Self:
        return cls.of(datetime.fromtimestamp(min(seconds, _LAST_SECOND), UTC))

    @property
    def iso(self) -> str:
        return f"{self.at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}"

    def describe(self, name: str) -> str:
        tense = "expired" if self.stage == "past" else "expires"
        when = f"{self.at.astimezone(UTC):%Y-%m-%d at %H:%M:%S} UTC"
        return f"The invite of {name} {tense} on {when}."

    def with_fix(self, name: str) -> str:
        return (
            f"{self.describe(name)} The run's operator can extend it with `fedgant renew`, and the "
            "same file then goes on working."
        )

    def with_cost(self, name: str) -> str:
        """For a client, whose pay depends on it."""
        return (
            f"{self.with_fix(name)} A client whose invite has expired keeps its seat, but gets no "
            "credit for the rounds that it misses, and no score if it misses the start."
        )


def parse_expiry(text: str) -> datetime | None:
    """The moment that --expires names, in UTC, or None for never."""
    text, now = text.strip(), datetime.now(UTC)
    if text.lower() == NEVER:
        return None
    moment = None
    with suppress(ValueError, OverflowError):
        moment = _moment(text, now).astimezone(UTC).replace(microsecond=0)
    if not moment:
        raise InputError(f"--expires: {text!r:.60} does not name one moment. {_FORMS}")
    if moment <= now:
        raise InputError(
            f"--expires: {text} has passed, since it is now {now:%Y-%m-%d %H:%M} UTC. To end an "
            "invite at once, use `fedgant revoke`."
        )
    return moment


def _moment(text: str, now: datetime) -> datetime:
    # A bare number could be meant as days, or be a date without its dashes.
    if re.fullmatch(r"[\d.]+ *[smhd]", text):
        return now + timedelta(seconds=parse_duration(text))
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return datetime.combine(date.fromisoformat(text), time.max, UTC)
    if not re.fullmatch(r"\d{4}-\d\d-\d\d[T ][\d:.]+(Z|[+-][\d:]+)", text):
        raise ValueError(text)
    return datetime.fromisoformat(text)
