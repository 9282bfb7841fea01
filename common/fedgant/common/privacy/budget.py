"""How a client's one epsilon is shared among all that it sends, and the noise that follows.

The accounting is Rényi differential privacy (Mironov, 2017), by Opacus. A *cost* is a Rényi
divergence at one order, and costs add up. The order follows from epsilon and delta alone, so the
sum is a bound even though the training's noise depends on a noisy count, and the models on earlier
answers (Feldman and Zrnic, 2021). docs/differential-privacy.md has the argument.
"""

import math
from dataclasses import dataclass
from typing import Self

from fedgant.common.config.privacy import DEFAULT_DELTA
from fedgant.common.documents.spending import Spending
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.privacy import summary

_ORDERS = (*range(2, 11), *range(12, 64), *(round(64 * 2 ** (step / 4)) for step in range(17)))
"""Up to 63, they are among those that Opacus tries by default, so it finds no higher epsilon.
Above 1,024, its binomial coefficients overflow."""
_COUNT, _CLASS_COUNTS, _FOLD_REPORTS = 0.01, 0.04, 0.3
"""Parts of the whole budget."""
_LEAST_FOR_TRAINING = 0.2
_DIGITS = 4


def cost_of(noise_multiplier: float, order: int, sample_rate: float = 1, steps: int = 1) -> float:
    """Of Gaussian noise that is this many times what one image can change."""
    if sample_rate == 1:
        return steps * order / (2 * noise_multiplier**2)
    # Opacus takes over a second to load.
    from opacus.accountants.analysis.rdp import compute_rdp

    figures = {"q": sample_rate, "noise_multiplier": noise_multiplier, "steps": steps}
    return float(compute_rdp(**figures, orders=float(order)))


def epsilon_of(cost: float, order: int, delta: float) -> float:
    """Theorem 21 of Balle et al. (2020), which Opacus uses too."""
    return cost + math.log((order - 1) / order) - math.log(delta * order) / (order - 1)


def recompute(spending: Spending) -> float:
    """The epsilon that a client's figures give, for the images that cost most."""
    order = spending.order
    training = cost_of(spending.noise_multiplier, order, spending.sample_rate, spending.steps)
    trained_on = training + sum(cost_of(noise, order) for noise in spending.other_noise.values())
    held_out = sum(cost_of(noise, order) for noise in spending.held_out_noise.values())
    return epsilon_of(max(trained_on, held_out), order, spending.delta)


def class_count_sensitivity(spec: ImageSpec) -> float:
    """How far one image can move the counts by class, in Euclidean length."""
    return math.sqrt(len(spec.classes)) if spec.is_multi_label else 1


@dataclass(frozen=True)
class Budget:
    """What one client may spend in a run. It follows from the plan, and never from the data."""

    order: int
    delta: float
    total: float
    other_noise: dict[str, float]
    held_out_noise: dict[str, float]
    """These two are as in `Spending`."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """`plan` is narrowed to the client's choice of evidence."""
        epsilon, delta = plan.privacy.epsilon, plan.privacy.delta
        assert epsilon
        order = max(_ORDERS, key=lambda order: (epsilon - epsilon_of(0, order, delta)) / order)
        total = epsilon - epsilon_of(0, order, delta)

        def noise_for(part: float) -> float:
            return _rounded_up(math.sqrt(order / (2 * part * total)))

        other = {"count": noise_for(_COUNT)}
        if plan.epsilon:
            other = {"summary": summary.deviation(plan.epsilon) / summary.SENSITIVITY}
        elif plan.evidence == "none" and plan.needs_class_counts:
            other["class_counts"] = noise_for(_CLASS_COUNTS)
        held_out = {"tests": noise_for(1 - _FOLD_REPORTS * bool(plan.retraining_folds))}
        if plan.retraining_folds:
            held_out["fold_reports"] = noise_for(_FOLD_REPORTS)
        if plan.retraining_folds > 1:
            other["fold_reports"] = held_out["fold_reports"]
        return cls(order, delta, total, other, held_out)

    @property
    def for_training(self) -> float:
        return self.total - sum(cost_of(noise, self.order) for noise in self.other_noise.values())

    @property
    def leaves_room_to_train(self) -> bool:
        return self.for_training >= _LEAST_FOR_TRAINING * self.total

    @property
    def usual_delta(self) -> float:
        return min(self.delta, DEFAULT_DELTA)

    @property
    def usual_epsilon(self) -> float:
        """What a client's own limits are held to, or a coordinator could just raise delta."""
        return epsilon_of(self.total, self.order, self.usual_delta)

    def spend(self, sample_rate: float, steps: int, holds_out: bool) -> Spending:
        """Finds the least noise with which these steps of DP-SGD fit the budget."""
        too_little, enough = 0.0, math.sqrt(steps * self.order / (2 * self.for_training)) * 1.001
        while enough - too_little > enough * 10**-_DIGITS:
            middle = (too_little + enough) / 2
            fits = cost_of(middle, self.order, sample_rate, steps) <= self.for_training
            too_little, enough = (too_little, middle) if fits else (middle, enough)
        spending = Spending(
            epsilon=1,
            delta=self.delta,
            noise_multiplier=_rounded_up(enough),
            sample_rate=sample_rate,
            steps=steps,
            order=self.order,
            other_noise=self.other_noise,
            held_out_noise=self.held_out_noise if holds_out else {},
        )
        return spending.model_copy(update={"epsilon": recompute(spending)})


def _rounded_up(noise: float) -> float:
    places = _DIGITS - 1 - math.floor(math.log10(noise))
    return round((math.floor(noise * 10.0**places) + 1) / 10.0**places, places)
