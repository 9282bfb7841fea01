"""What a private client sends about the models that it tested on one fold.

Noise on every class's count would swamp a mean over many classes. So classes that are about as
common form a *band*, and are counted together.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from fedgant.common.evaluation.answers import Answers
from fedgant.common.evaluation.intervals import Floats, Integers
from fedgant.common.plan import Plan
from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.noisy_counts import ROUNDING, Noisy, most_bytes
from fedgant.common.tensors.layout import UnusableError

_WIDEST_BAND = 3.0
"""A band's commonest class has at most this many times the images of its rarest."""
_NEVER_JOINED = 3
"""So few classes gain little from a band, and a site's own mix of them would tilt it."""
_DEVIATIONS = 12
"""Honest noise on a lead and on its total stays within this many, together."""


@dataclass(frozen=True)
class Bands:
    """For each class: its band, and what one of its images weighs, from 0 to 1."""

    of_class: Integers
    weights: Floats

    @classmethod
    def of(cls, balanced_weights: Sequence[float]) -> Self:
        given = np.array(balanced_weights)
        bands, least, band = np.empty(len(given), np.int64), 0.0, -1
        for label in given.argsort(kind="stable"):
            if given[label] > _WIDEST_BAND * least or len(given) <= _NEVER_JOINED:
                least, band = given[label], band + 1
            bands[label] = band
        largest = np.zeros(band + 1)
        np.maximum.at(largest, bands, given)
        return cls(bands, given / largest[bands])

    @property
    def sizes(self) -> Integers:
        """How many classes each band has."""
        return np.bincount(self.of_class)

    def add_up(self, labels: Integers, signs: Floats | int = 1) -> Floats:
        totals = np.bincount(self.of_class[labels], self.weights[labels] * signs, len(self.sizes))
        return totals.astype(float)


def report_deviation(plan: Plan) -> float:
    """An image moves one band's total, and its lead for each of the fold's models, by up to 1."""
    return Budget.of(plan).held_out_noise["fold_reports"] * math.sqrt(plan.fold_models + 1)


def noisy_totals(labels: Tensor, bands: Bands, deviation: float) -> Noisy:
    return Noisy.of(bands.add_up(labels.cpu().long().numpy()), deviation)


def noisy_leads(logits: Iterable[Tensor], labels: Tensor, bands: Bands, deviation: float) -> Noisy:
    answers = (Answers(one, labels, None) for one in logits)
    leads = [bands.add_up(a.labels, np.where(a.given == a.labels, 1.0, -1.0)) for a in answers]
    return Noisy.of(np.array(leads), deviation)


def max_noisy_report_bytes(models: int, classes: int) -> int:
    return most_bytes((models + 1) * classes)


class NoisyReport(BaseModel):
    """Several models' noisy counts on one site's fold."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    totals: Noisy
    """For each band, the weight of its images. Every report on a fold has the same."""
    leads: Noisy
    """For each model and band, the weight of its right answers less that of its wrong ones."""

    def has_images_of(self, other: "NoisyReport") -> bool:
        return self.totals == other.totals

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, content: bytes, models: int, bands: Bands, deviation: float) -> Self:
        """Refuses a claim to other noise than the run's, which would move every share."""
        try:
            report = cls.model_validate_json(content)
        except ValidationError:
            raise UnusableError("it is not a table of noisy counts") from None
        count = len(bands.sizes)
        if (len(report.totals.counts), len(report.leads.counts)) != (count, models * count):
            raise UnusableError("its length does not fit the models and classes that were tested")
        stated, deviation = (report.totals, report.leads), math.hypot(deviation, ROUNDING)
        if not all(math.isclose(one.deviation, deviation, rel_tol=1e-3) for one in stated):
            raise UnusableError("its noise is not that of the run's terms")
        beyond = abs(report.leads.array.reshape(models, count)) - report.totals.array
        if beyond.max() > _DEVIATIONS * deviation:
            raise UnusableError("its counts do not add up")
        return report
