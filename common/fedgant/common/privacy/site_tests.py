"""A site's test of one model in either form: exact sums, or a private run's noisy counts."""

from collections.abc import Sequence
from typing import Any

from fedgant.common.documents.evaluation import Metrics
from fedgant.common.evaluation import metrics
from fedgant.common.evaluation.sums import Sums
from fedgant.common.plan import Plan
from fedgant.common.privacy import noisy_metrics
from fedgant.common.privacy.noisy_counts import NoisyCounts

SiteTest = Sums | NoisyCounts


def decode_test(content: bytes, plan: Plan) -> SiteTest:
    kind = NoisyCounts if plan.privacy.epsilon else Sums
    return kind.decode(content, len(plan.images.classes), plan.images.is_multi_label)


def merged(tests: Sequence[Any]) -> SiteTest:
    """They must be of one form."""
    together: SiteTest = tests[0].merge(*tests[1:])
    return together


def value_of(test: SiteTest, metric: str) -> float | None:
    if isinstance(test, Sums):
        return metrics.value_of(test, metric)
    estimate = noisy_metrics.estimate_of(test, metric)
    return estimate and estimate.value


def metrics_of(test: SiteTest, curves: bool = True) -> Metrics:
    if isinstance(test, Sums):
        return metrics.metrics_of(test, curves)
    return noisy_metrics.metrics_of(test)
