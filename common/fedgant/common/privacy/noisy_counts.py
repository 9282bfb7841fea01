"""What a private client sends about a model on its held-out images, in place of `Sums`."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from fedgant.common.evaluation.answers import Answers, scores_of
from fedgant.common.evaluation.intervals import Floats
from fedgant.common.limits import MAX_IMAGES
from fedgant.common.plan import Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.gaussian import secret_noise
from fedgant.common.tensors.layout import UnusableError

Occasion = Literal["audition", "round", "final"]

_STEPS = (0.25, 0.5, 1, 1.5, 2.25, 3.5, 6)
EDGES = np.array([*(-step for step in reversed(_STEPS)), 0, *_STEPS])
"""Between the bins of the second class's log-odds. They are fixed, so no image can move one."""
_ROUNDS, _AUDITION = 0.3, 0.4
"""All the rounds' part of the tests' budget, and the audition's part of the rest."""
_GROUPS, _SCORES = 0.1, 0.4
"""Parts of one test's budget. The answers have the rest."""
ROUNDING = 12**-0.5
"""The deviation that rounding to a whole number adds."""
_MOST = 1000 * MAX_IMAGES

Count = Annotated[int, Field(ge=-_MOST, le=_MOST)]
Deviation = Annotated[float, Field(ge=ROUNDING, le=_MOST)]


class Noisy(BaseModel):
    """Whole numbers, each with its own noise. Any may be negative."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)

    counts: tuple[Count, ...]
    deviation: Deviation

    @classmethod
    def of(cls, exact: Floats, deviation: float) -> Self:
        # Rounding also drops the last bits, which floating-point attacks read.
        noisy = np.rint(exact.ravel() + deviation * secret_noise([exact.size]).numpy())
        counts = tuple(map(int, noisy.clip(-_MOST, _MOST)))
        return cls(counts=counts, deviation=math.hypot(deviation, ROUNDING))

    @property
    def array(self) -> Floats:
        return np.array(self.counts, float)

    def __add__(self, other: "Noisy") -> "Noisy":
        counts = tuple(a + b for a, b in zip(self.counts, other.counts, strict=True))
        deviation = math.hypot(self.deviation, other.deviation)
        return Noisy.model_construct(counts=counts, deviation=deviation)


class _Sent(BaseModel):
    model_config = ConfigDict(extra="forbid")

    answers: Noisy
    groups: Noisy
    scores: Noisy | None = None


def noise_of_test(plan: Plan, occasion: Occasion) -> float | None:
    """One test's noise multiplier, or None if the budget has no such test.

    The parts add up to 1 over all the tests that a plan allows.
    """
    rounds = _ROUNDS * plan.tests_rounds
    audition = _AUDITION * (1 - rounds) * (plan.evidence != "none")
    parts = {"round": rounds / plan.rounds, "audition": audition, "final": 1 - rounds - audition}
    part = parts[occasion]
    return Budget.of(plan).held_out_noise["tests"] / math.sqrt(part) if part else None


@dataclass(frozen=True)
class NoisyCounts:
    """One model's noisy counts on a set of images."""

    classes: int
    is_multi_label: bool
    answers: Noisy
    """For each class, its images that were answered rightly, and wrongly. With multi-label data,
    the same two follow for the images that lack it."""
    groups: Noisy
    """Their number, by which the intervals allow for the images of one patient being alike."""
    scores: Noisy | None = None
    """With two classes: the first one's images in each bin, and then the second one's."""

    @classmethod
    def of(
        cls, logits: Tensor, labels: Tensor, groups: Tensor | None, noise: float, with_scores: bool
    ) -> Self:
        """Each call spends `noise`, a noise multiplier, anew."""
        answers = Answers(logits, labels, None)
        classes, is_multi_label = answers.classes, answers.is_multi_label
        is_wrong, scores = answers.given != answers.labels, None
        if is_multi_label:
            cells = 4 * np.arange(classes) + 2 * (answers.labels == 0) + is_wrong
        else:
            cells = 2 * answers.labels + is_wrong
        table = np.bincount(cells.ravel(), minlength=_cells(classes, is_multi_label))
        if with_scores and classes == 2 and not is_multi_label:
            bins = EDGES.searchsorted(scores_of(answers.logits, False)[:, 1].numpy())
            by_score = np.bincount(answers.labels * (len(EDGES) + 1) + bins, minlength=_BINS)
            scores = Noisy.of(by_score.astype(float), noise / math.sqrt(_SCORES))
        ids = np.full(len(labels), -1) if groups is None else groups.cpu().numpy()
        count = len(np.unique(ids[ids >= 0])) + np.count_nonzero(ids < 0)
        # An image is in one cell or, with multi-label data, in one for each class.
        sensitivity = math.sqrt(classes if is_multi_label else 1)
        rest = 1 - _GROUPS - _SCORES * bool(scores)
        return cls(
            classes,
            is_multi_label,
            Noisy.of(table.astype(float), sensitivity * noise / math.sqrt(rest)),
            Noisy.of(np.array([count], float), noise / math.sqrt(_GROUPS)),
            scores,
        )

    def merge(self, *others: Self) -> Self:
        """Nothing is clamped, since that would add up to a bias."""
        scores = [other.scores for other in others if other.scores]
        return type(self)(
            self.classes,
            self.is_multi_label,
            sum((other.answers for other in others), self.answers),
            sum((other.groups for other in others), self.groups),
            sum(scores, self.scores) if self.scores and len(scores) == len(others) else None,
        )

    def encode(self) -> bytes:
        sent = _Sent(answers=self.answers, groups=self.groups, scores=self.scores)
        return sent.model_dump_json(exclude_none=True).encode()

    @classmethod
    def decode(cls, content: bytes, classes: int, is_multi_label: bool) -> Self:
        cells = _cells(classes, is_multi_label)
        if len(content) > (most := most_bytes(cells + _BINS)):
            raise UnusableError(f"it has {len(content):,} bytes, above {most:,}")
        try:
            sent = _Sent.model_validate_json(content)
        except ValidationError:
            raise UnusableError("it is not a table of noisy counts") from None
        bins = _BINS * (classes == 2 and not is_multi_label)
        fits = (len(sent.answers.counts), len(sent.groups.counts)) == (cells, 1)
        if not fits or (sent.scores and not 0 < bins == len(sent.scores.counts)):
            raise UnusableError("its counts do not fit this run's classes")
        return cls(classes, is_multi_label, sent.answers, sent.groups, sent.scores)


_BINS = 2 * (len(EDGES) + 1)


def most_bytes(counts: int) -> int:
    return 256 + counts * len(f"{-_MOST},")


def _cells(classes: int, is_multi_label: bool) -> int:
    return classes * (4 if is_multi_label else 2)
