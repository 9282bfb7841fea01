"""An operator's change to a run that has begun, as the status, the report and a receipt hold it."""

from pydantic import BaseModel, ConfigDict, FiniteFloat, field_validator

from fedgant.common.text import format_duration, listed

QUORUM, SEATS, ROUNDS = "federation.quorum", "federation.clients", "federation.rounds"
ROUND_TIMEOUT, AUDITION_TIMEOUT = "federation.round_timeout", "audition.timeout"
TIMEOUTS = ROUND_TIMEOUT, AUDITION_TIMEOUT

# Reports hold these words and `verify` checks them, so a released one is never edited.
AMENDABLE = {
    QUORUM: "the quorum",
    ROUND_TIMEOUT: "the time for a round",
    AUDITION_TIMEOUT: "the time to join",
    SEATS: "the number of seats",
    ROUNDS: "the number of rounds",
}
"""The settings that can change during a run, each with the words for it."""

Value = int | FiniteFloat | None


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Change(_Part):
    """One setting's old and new value. A timeout is in seconds, and no quorum is a majority."""

    key: str
    before: Value = None
    after: Value = None

    @field_validator("before", "after")
    @classmethod
    def _whole_if_it_can_be(cls, value: float | None) -> float | None:
        # Protobuf carries every value as a double.
        return value if value is None or value % 1 else int(value)

    @property
    def is_lower(self) -> bool:
        return self.before is not None and self.after is not None and self.after < self.before

    def describe(self) -> str:
        verb = "lowered" if self.is_lower else "raised"
        verb = "changed" if None in (self.before, self.after) else verb
        before, after = (shown(self.key, value) for value in (self.before, self.after))
        return f"{verb} {AMENDABLE.get(self.key, self.key)} from {before} to {after}"


class Amendment(_Part):
    """It has `changes`, or else the name of a client in `revoked` or `readmitted`."""

    at: str
    """In UTC, as in 2027-01-04T10:15:00Z."""
    phase: str
    """`joining`, `training` or `scoring`."""
    round: int = 0
    """How many rounds had begun."""
    changes: tuple[Change, ...] = ()
    revoked: str | None = None
    readmitted: str | None = None

    @property
    def when(self) -> str:
        words = {"joining": "Before round 1", "scoring": "After the last round"}
        return words.get(self.phase, f"In round {self.round}")

    @property
    def what(self) -> str:
        if self.revoked:
            return f"shut out {self.revoked}"
        if self.readmitted:
            return f"let {self.readmitted} back in"
        return listed(change.describe() for change in self.changes)

    def describe(self) -> str:
        return f"{self.when}, the operator {self.what}."


def shown(key: str, value: float | None) -> str:
    if value is None:
        return "a majority"
    return format_duration(value) if key in TIMEOUTS else f"{value:,}"
