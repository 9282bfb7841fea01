"""How far a round's secure aggregation has come."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

from fedgant.common.masking.rules import STAGES, Stage
from fedgant.server.logic import events


@dataclass(frozen=True)
class Masking:
    """The masked diffs themselves are the round's `diffs`. Their senders are the survivors."""

    stage: Stage = "keys"
    opened_at: float = 0.0
    """Of a stage after the first, which has the round's own deadlines."""
    answers: Mapping[Stage, Mapping[str, str]] = field(default_factory=dict)
    """Each client's file, by stage."""
    bases: Mapping[str, str] = field(default_factory=dict)
    """What each client's keys say that it has trained from."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """By member of the roster, once that is fixed."""
    threshold: int = 0
    declined: Mapping[str, str] = field(default_factory=dict)
    """Why a survivor does not help to unmask the sum. Its diff counts all the same."""
    restarts: int = 0
    """How often the round has gone back to `keys`."""

    def files(self, stage: Stage) -> Mapping[str, str]:
        return self.answers.get(stage, {})

    @property
    def has_survivors(self) -> bool:
        return self.stage in ("signature", "unmasking")

    @property
    def can_restart(self) -> bool:
        """Whether no client can have masked anything, so that a new roster makes no second sum."""
        return self.stage in ("keys", "shares")

    def awaits(self, name: str, survivors: Container[str]) -> bool:
        if name in self.files(self.stage) or name in self.declined:
            return False
        if self.stage == "diff":
            return name in self.files("shares") and name not in survivors
        if self.has_survivors:
            return name in survivors
        return self.stage == "keys" or name in self.weights

    def after(self, event: events.MaskingEvent) -> "Masking":
        match event:
            case events.MaskingAnswered():
                files = {**self.files(self.stage), event.name: event.file}
                bases = {**self.bases, event.name: event.basis} if event.basis else self.bases
                return replace(self, answers={**self.answers, self.stage: files}, bases=bases)
            case events.UnmaskingDeclined():
                return replace(self, declined={**self.declined, event.name: event.reason})
            case events.RosterFixed():
                fixed = replace(self, weights=event.weights, threshold=event.threshold)
                return replace(fixed, stage="shares", opened_at=event.at)
        return replace(self, stage=STAGES[STAGES.index(self.stage) + 1], opened_at=event.at)
