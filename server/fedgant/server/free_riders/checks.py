"""Which of a client's rounds count as work, and what the rest cost it."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from fedgant.common.config.user_code import is_factory
from fedgant.common.plan import Plan
from fedgant.common.privacy.summary import COUNT_WEIGHT, deviation
from fedgant.common.text import counted, listed
from fedgant.server.logic.state import State

MIN_NOVELTY = 1e-4
MIN_PATTERN = 5.5
_PREDICTABLE = 0.01
_PREDICTABLE_IN_8_BITS = 0.03
"""Rounding alone leaves about 0.01 of a diff unexplained."""

_Outcome = Literal["credited", "missing", "zero", "copy", "noise"]
_SEEN: dict[_Outcome, str] = {
    "missing": "missing or rejected",
    "zero": "all zero",
    "copy": "a copy of earlier diffs or global steps",
    "noise": "noise, apart from what earlier diffs and global steps explain",
}


@dataclass(frozen=True)
class Credit:
    picked: int = 0
    credited: int = 0
    faked: int = 0
    flag: str | None = None

    @property
    def participation(self) -> float:
        """A faked diff is averaged into the model, so it costs more than a missing one."""
        return max(self.credited - self.faked, 0) / self.picked if self.picked else 1.0


def credit_of(state: State, name: str) -> Credit:
    outcomes = Counter(_outcomes(state, name))
    picked, credited = outcomes.total(), outcomes["credited"]
    credit = Credit(picked, credited, outcomes["copy"] + outcomes["noise"])
    if credited == picked:
        return credit
    seen = [f"{text} in {outcomes[kind]}" for kind, text in _SEEN.items() if outcomes[kind]]
    penalty = " Each copy or noise also cancels a credited round." if credit.faked else ""
    flag = (
        f"Credited for {credited} of the {counted(picked, 'round')} that it was picked for. Its "
        f"diff was {listed(seen)}.{penalty} Its Shapley value counts at {credit.participation:.0%}."
    )
    return Credit(picked, credited, credit.faked, flag)


def _outcomes(state: State, name: str) -> Iterator[_Outcome]:
    audition = state.clients[name].audition
    # With one batch an epoch nothing is random, so honest diffs can follow from earlier ones.
    may_repeat = plausible_sizes(state, name)[0] <= state.charter.plan.training.batch_size + 1
    is_coarse = "8-bit" in state.settings.compression.model_dump().values()
    predictable = _PREDICTABLE_IN_8_BITS if is_coarse else _PREDICTABLE
    expects_pattern = _leaves_a_pattern(state.charter.plan, may_repeat)
    sent = {audition.file} if audition and not may_repeat else set()
    for round_ in (r for r in state.rounds if name in r.picked):
        diff, inspection = round_.diffs.get(name), round_.inspections.get(name)
        if not diff:
            yield "missing"
            continue
        if may_repeat and inspection and inspection.novelty < predictable:
            inspection = None
        pattern = inspection.pattern if inspection else None
        if diff.norm == 0:
            yield "zero"
        elif diff.file in sent or (inspection and inspection.novelty < MIN_NOVELTY):
            yield "copy"
        elif expects_pattern and pattern is not None and pattern < MIN_PATTERN:
            yield "noise"
        else:
            yield "credited"
        sent.add(diff.file)


def _leaves_a_pattern(plan: Plan, has_one_batch: bool) -> bool:
    """AdamW scales each weight's step alone, which wipes out the pattern of a head or of one batch.

    A user's own model may have frozen all but its head by itself.
    """
    may_be_a_head = bool(plan.training.freeze) or is_factory(plan.model)
    return plan.training.optimizer != "adamw" or not (may_be_a_head or has_one_batch)


_DEVIATIONS = 4


def plausible_sizes(state: State, name: str) -> range:
    plan, samples, slack = state.charter.plan, state.clients[name].samples, 0
    if plan.epsilon:
        noise = deviation(plan.epsilon) / COUNT_WEIGHT * math.sqrt(len(plan.images.classes))
        slack = math.ceil(_DEVIATIONS * noise)
    return range(max(samples - slack, 1), samples + slack + 1)
