"""Which free-rider checks apply to a run, and which of a client's rounds they credit as work.

There are four checks: that a diff is not all `zero`, not `resent` byte for byte, not a `copy` mixed
from what its client already had, and not `noise`. The last two go by the measurements of
sketches.py. Honest diffs would fail them in some runs, and every such exemption is decided here.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from fedgant.common.config.settings import Compression
from fedgant.common.config.user_code import is_factory
from fedgant.common.documents.report import FreeRiderCheck, Notice, SkippedDiffs
from fedgant.common.names import natural_order
from fedgant.common.privacy.summary import COUNT_WEIGHT, deviation
from fedgant.server.logic.events import Inspection
from fedgant.server.logic.state import State

Check = Literal["zero", "resent", "copy", "noise"]
Exemption = Literal[
    "not-measured", "one-batch", "small-head", "adamw", "sparse", "private", "masked"
]
_Outcome = Literal["credited", "missing", "zero", "copy", "noise"]

MIN_NOVELTY = 1e-4
MIN_PATTERN = 5.5

_MIN_MOVEMENT = 1e-4
_VALUES_PER_REFERENCE = 4
_MIN_HEAD_WEIGHTS = 1000
_MIN_BEFORE_LOCAL_HEAD = 4000
_PREDICTABLE = 0.01
_PREDICTABLE_IN_8_BITS = 0.03
"""Rounding alone leaves about 0.01 of a diff unexplained."""
_COUNT_DEVIATIONS = 4
_MIN_SPARSE_VALUES = 1000
_NEW_BEYOND_ROUNDING = 0.9
"""Sparse rounding leaves about 0.3 of any diff unexplained, be it honest or a copy, and looks like
noise. Even in a diff that is all new, it halves the pattern."""


def can_measure_round(movement: float) -> bool:
    """Whether a round's diffs can be measured.

    They cannot once the model moves by so small a part of itself that honest diffs repeat too.
    """
    return movement >= _MIN_MOVEMENT


def can_measure_diff(nonzero_values: int, level: Compression) -> bool:
    """Whether a sketch holds enough of a diff. A sparse one may have gone to other layers."""
    return level != "sparse" or nonzero_values >= _MIN_SPARSE_VALUES


def can_measure_layer(values: int, references: int) -> bool:
    """Whether a layer is large enough that something is left once the references are taken out."""
    return values >= _VALUES_PER_REFERENCE * (references + 1)


def can_measure_pattern(
    watched_sizes: Sequence[int],
    has_frozen_layers: bool,
    is_multi_label: bool,
    has_local_head: bool,
) -> bool:
    """Whether the diffs of a model with watched layers of these sizes can be told from noise.

    They cannot in a small head on a frozen backbone, whose honest diffs often look like noise. A
    multi-label head trains each class's row alone, so there the layers before it must show it. A
    head that stays at the sites leaves that to layers with a fainter pattern, so it takes more.
    """
    if has_local_head and max(watched_sizes, default=0) < _MIN_BEFORE_LOCAL_HEAD:
        return False
    if is_multi_label:
        return sum(watched_sizes[:-1]) >= _MIN_HEAD_WEIGHTS
    return sum(watched_sizes) >= _MIN_HEAD_WEIGHTS or not has_frozen_layers


@dataclass(frozen=True)
class _ClientRules:
    """What the run's settings and a client's size mean for the checks on its diffs."""

    has_one_batch: bool
    """With one batch an epoch nothing is random, so honest diffs can follow from earlier ones."""
    predictable_below: float
    adamw_hides_pattern: bool
    """AdamW scales each weight's step alone, which erases the pattern of a head or a batch. With
    SCAFFOLD, it brings that of any honest diff close to the limit."""
    has_sparse_diffs: bool
    is_private: bool
    """The terms require noise, which hides a pattern and makes any copy look new."""
    is_masked: bool

    @classmethod
    def of(cls, state: State, name: str) -> "_ClientRules":
        plan = state.charter.plan
        has_one_batch = plausible_sizes(state, name)[0] <= plan.training.batch_size + 1
        is_coarse = {"8-bit", "sparse"} & {*state.settings.compression.model_dump().values()}
        # A user's own model may have frozen all but its head by itself.
        may_be_a_head = bool(plan.training.freeze) or is_factory(plan.model)
        return cls(
            has_one_batch,
            _PREDICTABLE_IN_8_BITS if is_coarse else _PREDICTABLE,
            plan.training.optimizer == "adamw"
            and (may_be_a_head or has_one_batch or plan.training.scaffold),
            state.settings.compression.diffs == "sparse",
            bool(plan.privacy.epsilon),
            plan.privacy.secure_aggregation,
        )

    def exemptions(self, inspection: Inspection | None) -> dict[Check, Exemption]:
        """The checks that do not apply to one diff, each with the reason."""
        if self.is_masked:
            return dict.fromkeys(get_args(Check), "masked")
        if self.is_private:
            return {"copy": "private", "noise": "private"}
        exempt: dict[Check, Exemption] = {}
        if self.has_one_batch:
            # Its diff may equal its audition. It is still compared with those of earlier rounds.
            exempt |= {"resent": "one-batch", "copy": "one-batch"}
        if not inspection:
            return exempt | {"copy": "not-measured", "noise": "not-measured"}
        if inspection.pattern is None:
            exempt["noise"] = "small-head"
        elif self.adamw_hides_pattern:
            exempt["noise"] = "adamw"
        elif self.has_one_batch and inspection.novelty < self.predictable_below:
            exempt["noise"] = "one-batch"
        if self.has_sparse_diffs:
            if MIN_NOVELTY <= inspection.novelty < _NEW_BEYOND_ROUNDING:
                exempt.setdefault("copy", "sparse")
            is_faint = MIN_PATTERN / 2 <= (inspection.pattern or 0) < MIN_PATTERN
            if is_faint or inspection.novelty < _NEW_BEYOND_ROUNDING:
                exempt.setdefault("noise", "sparse")
        return exempt


def check_coverage(state: State) -> tuple[FreeRiderCheck, ...]:
    """For the report: how many of the rounds' diffs each check applied to, and why not the rest."""
    rules = {name: _ClientRules.of(state, name) for name in state.clients}
    senders = {check: defaultdict[Exemption, list[str]](list) for check in get_args(Check)}
    for round_ in state.rounds:
        for name in round_.diffs:
            for check, reason in rules[name].exemptions(round_.inspections.get(name)).items():
                senders[check][reason].append(name)
    total = sum(len(round_.diffs) for round_ in state.rounds)
    return tuple(
        FreeRiderCheck(
            check=check,
            checked=total - sum(map(len, by_reason.values())),
            skipped=tuple(
                SkippedDiffs(
                    reason=reason,
                    diffs=len(names),
                    clients=tuple(sorted({*names}, key=natural_order)),
                )
                for reason, names in sorted(by_reason.items())
            ),
        )
        for check, by_reason in senders.items()
    )


@dataclass(frozen=True)
class Credit:
    """A client's rounds: those that it was picked for, was credited with, and faked."""

    picked: int = 0
    credited: int = 0
    faked: int = 0
    flag: Notice | None = None
    presence: float = 1
    """The part of the rounds that opened after it had joined."""
    uncopied: float = 1
    """What the check for copies in the retraining leaves it."""

    @property
    def participation(self) -> float:
        """The factor on its Shapley value. A faked diff is averaged in, so it costs double."""
        worked = max(self.credited - self.faked, 0) / self.picked if self.picked else 1.0
        return worked * self.presence * self.uncopied


def credit_of(state: State, name: str) -> Credit:
    outcomes = Counter(outcome for _, outcome in _outcomes(state, name))
    credit = Credit(outcomes.total(), outcomes["credited"], outcomes["copy"] + outcomes["noise"])
    if state.settings.scoring.retrains:
        # Retraining values a late joiner as if it had trained in every round.
        presence = 1 - state.clients[name].rounds_before / state.total_rounds
        credit = replace(credit, presence=max(presence, 0))
    if credit.credited == credit.picked:
        return credit
    counts = {outcome: outcomes[outcome] for outcome in get_args(_Outcome)}
    flag = Notice.of(
        "rounds-not-credited", picked=credit.picked, **counts, participation=credit.participation
    )
    return replace(credit, flag=flag)


def uncredited_rounds(state: State, name: str) -> dict[str, tuple[int, ...]]:
    """The numbers of the rounds that earned a client no credit, by the reason."""
    numbers = defaultdict[str, list[int]](list)
    for number, outcome in _outcomes(state, name):
        if outcome != "credited":
            numbers[outcome].append(number)
    return {outcome: tuple(found) for outcome, found in numbers.items()}


def _outcomes(state: State, name: str) -> Iterator[tuple[int, _Outcome]]:
    rules, audition = _ClientRules.of(state, name), state.clients[name].audition
    sent = set()
    for round_ in (r for r in state.rounds if name in r.picked):
        if not (diff := round_.diffs.get(name)):
            yield round_.number, "missing"
            continue
        found = round_.inspections.get(name)
        exempt = rules.exemptions(found)
        is_audition = audition and "resent" not in exempt and diff.file == audition.file
        is_mixed = found and "copy" not in exempt and found.novelty < MIN_NOVELTY
        if diff.norm == 0 and "zero" not in exempt:
            yield round_.number, "zero"
        elif diff.file in sent or is_audition or is_mixed:
            yield round_.number, "copy"
        elif found and "noise" not in exempt and (found.pattern or 0) < MIN_PATTERN:
            yield round_.number, "noise"
        else:
            yield round_.number, "credited"
        sent.add(diff.file)


def plausible_sizes(state: State, name: str) -> range:
    """How many images a client may really hold, since a private count on record is noisy."""
    plan, samples, slack = state.plan_of(name), state.clients[name].samples, 0
    if plan.epsilon:
        noise = deviation(plan.epsilon) / COUNT_WEIGHT * math.sqrt(len(plan.images.classes))
        slack = math.ceil(_COUNT_DEVIATIONS * noise)
    return range(max(samples - slack, 1), samples + slack + 1)
