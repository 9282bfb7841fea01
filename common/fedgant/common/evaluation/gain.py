"""What a site gained: the joint model's figure less its own model's, on the same images."""

import numpy as np
from torch import Tensor

from fedgant.common.documents.evaluation import Interval
from fedgant.common.evaluation.answers import Answers, influences_on
from fedgant.common.evaluation.intervals import Floats, difference
from fedgant.common.evaluation.metrics import estimate_of
from fedgant.common.evaluation.sums import Sums

_PRIOR_GROUPS = 0.5
"""How many groups it takes before half of a measured correlation is believed."""


def gain_interval(
    joint_logits: Tensor, alone_logits: Tensor, labels: Tensor, groups: Tensor | None, metric: str
) -> Interval | None:
    """It is narrower where the two models fail on the same groups, which only the site can see."""
    models = [Answers(logits, labels, groups) for logits in (joint_logits, alone_logits)]
    joint, alone = (estimate_of(Sums.of_answers(answers), metric) for answers in models)
    if joint is None or alone is None:
        return None
    return difference(joint, alone, _correlation(*(_influences(one, metric) for one in models)))


def _influences(answers: Answers, metric: str) -> Floats:
    if metric == "accuracy":
        return influences_on(*answers.accuracy())
    terms = (term for one in answers.by_class() for term in one.influences(metric))
    return sum(terms, np.zeros(answers.groups))


def _correlation(first: Floats, second: Floats) -> float:
    """Shrunk towards 0 where a few groups have most of the variance, as with a rare class."""
    if not (first.any() and second.any()):
        return 0.0
    first, second = first / np.linalg.norm(first), second / np.linalg.norm(second)
    groups = 1 / np.square((first**2 + second**2) / 2).sum()
    measured = float(first @ second)
    return min(measured, float(measured * groups / (groups + _PRIOR_GROUPS)))
