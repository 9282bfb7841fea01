"""From sums to figures. docs/evaluation.md defines each of them."""

from statistics import fmean
from typing import Any, get_args

from fedgant.common.config.settings import AREAS, MetricName
from fedgant.common.documents.evaluation import CalibrationBin, Interval, Metrics
from fedgant.common.evaluation.answers import MEANS
from fedgant.common.evaluation.curves import (
    WANTED_SENSITIVITIES,
    precision_recall_curve,
    roc_curve,
    threshold_for,
)
from fedgant.common.evaluation.histogram import Histogram
from fedgant.common.evaluation.intervals import Estimate, mean_of, newcombe, wilson
from fedgant.common.evaluation.proportions import Proportion
from fedgant.common.evaluation.sums import TENTHS, UNIT, Sums

_MAX_CURVE_CLASSES = 100
_POINTS_A_CURVE, _POINTS_IN_ALL = 120, 1500


def value_of(sums: Sums, metric: str) -> float | None:
    """The figure that a value of `evaluation.metric` names. None if the labels cannot define it."""
    estimate = estimate_of(sums, metric)
    return estimate and estimate.value


def estimate_of(sums: Sums, metric: str) -> Estimate | None:
    if metric == "accuracy":
        return sums.accuracy.estimate() if sums.images else None
    if metric in AREAS:
        terms = [_area(sums, index, metric) for index in _ranked(sums)]
    elif metric == "f1":
        pairs = list(zip(sums.by_class("recall"), sums.by_class("jaccard"), strict=True))
        judged = pairs[1:] if _has_two_classes(sums) else pairs
        terms = [_f1(jaccard.estimate()) for recall, jaccard in judged if recall.trials]
    else:
        terms = [term.estimate() for term in _balanced_terms(sums)]
    if not terms:
        return None
    overlap = sums.totals["overlap"][MEANS.index(metric)] / TENTHS / sums.accuracy.groups
    return mean_of(terms, overlap)


def metrics_of(sums: Sums, curves: bool = True) -> Metrics:
    """Without `curves`, it also leaves out the calibration and the thresholds."""
    estimates = {
        metric.replace("-", "_"): estimate
        for metric in get_args(MetricName)
        if (estimate := estimate_of(sums, metric))
    }
    recall, precision = sums.by_class("recall"), sums.by_class("precision")
    histograms, ranked = _histograms(sums), _ranked(sums)
    errors = [fmean(sums.histograms[i].greatest_error(a) for i in ranked) for a in AREAS if ranked]
    has_loss = sums.images and not sums.totals["not_a_number"]
    figures: dict[str, Any] = {name: estimate.value for name, estimate in estimates.items()}
    return Metrics(
        images=sums.images,
        groups=int(sums.accuracy.groups),
        not_a_number=int(sums.totals["not_a_number"]),
        loss=float(sums.totals["loss"]) / UNIT / sums.images if has_loss else None,
        recall=tuple(one.value for one in recall),
        precision=tuple(one.value for one in precision),
        confusion=_confusion(sums),
        class_images=tuple(int(one.trials) for one in recall),
        class_groups=tuple(int(one.groups) for one in recall),
        class_auroc=tuple(one and one.area("auroc") for one in histograms),
        class_auprc=tuple(one and one.area("auprc") for one in histograms),
        area_error=max(errors, default=None),
        intervals={name: (one.low, one.high) for name, one in estimates.items()},
        recall_intervals=tuple(map(_interval, recall)),
        precision_intervals=tuple(map(_interval, precision)),
        **figures,
        **(_curves(sums, histograms) | _calibration(sums) if curves else {}),
    )


def _has_two_classes(sums: Sums) -> bool:
    return sums.classes == 2 and not sums.is_multi_label


def _ranked(sums: Sums) -> list[int]:
    """The classes whose areas make up the means."""
    return [index for index, one in sums.histograms.items() if one.has_both_sides]


def _histograms(sums: Sums) -> list[Histogram | None]:
    """One for each class, or None where it defines no area."""
    ranked = {index: sums.histograms[index] for index in _ranked(sums)}
    if ranked and _has_two_classes(sums):
        ranked[0] = ranked[1].mirrored()
    return [ranked.get(index) for index in range(sums.classes)]


def _independent(sums: Sums, index: int) -> tuple[float, float]:
    """How many independent images a class's positives and its negatives are worth."""
    histogram, likeness = sums.histograms[index], sums.totals["likeness"][index] / TENTHS
    return histogram.found[-1] ** 2 / likeness[0], histogram.mistaken[-1] ** 2 / likeness[1]


def _area(sums: Sums, index: int, metric: str) -> Estimate:
    histogram = sums.histograms[index]
    area, (positives, negatives) = histogram.area(metric), _independent(sums, index)
    of_positives, of_negatives = histogram.variances(metric)
    variance = of_positives * histogram.found[-1] / positives
    variance += of_negatives * histogram.mistaken[-1] / negatives
    if metric == "auroc":
        return newcombe(area, positives, negatives, variance)
    # AUPRC also moves with the share of positives, and they come in whole groups.
    own = Proportion(*sums.totals["recall"][index])
    drift = float(histogram.positives @ histogram.influences(metric)[0]) / own.trials
    variance += drift**2 * own.trial_squares
    measured = area * (1 - area) / variance if variance and area < 1 else negatives
    return wilson(area, min(positives, measured))


def _f1(jaccard: Estimate) -> Estimate:
    value, low, high = (2 * share / (1 + share) for share in jaccard[:3])
    return Estimate(value, low, high, jaccard.variance * 4 / (1 + jaccard.value) ** 4)


def _balanced_terms(sums: Sums) -> list[Proportion]:
    if sums.is_multi_label:
        pairs = zip(sums.by_class("recall"), sums.by_class("specificity"), strict=True)
        return [side for pair in pairs if pair[0].trials and pair[1].trials for side in pair]
    present = [recall for recall in sums.by_class("recall") if recall.trials]
    return present if len(present) > 1 else []


def _interval(proportion: Proportion) -> Interval | None:
    return proportion.estimate()[1:3] if proportion.trials else None


def _confusion(sums: Sums) -> tuple[tuple[int, ...], ...] | None:
    if sums.is_multi_label:
        rows = [
            (others.hits, others.trials - others.hits, own.trials - own.hits, own.hits)
            for own, others in zip(
                sums.by_class("recall"), sums.by_class("specificity"), strict=True
            )
        ]
    elif "confusion" in sums.totals:
        rows = sums.totals["confusion"].tolist()
    else:
        return None
    return tuple(tuple(map(int, row)) for row in rows)


def _curves(sums: Sums, histograms: list[Histogram | None]) -> dict[str, Any]:
    if sums.classes > _MAX_CURVE_CLASSES or not any(histograms):
        return {}
    most = min(_POINTS_A_CURVE, _POINTS_IN_ALL // sums.classes)
    return {
        "roc": [roc_curve(one, most) if one else () for one in histograms],
        "precision_recall": [
            precision_recall_curve(one, most) if one else () for one in histograms
        ],
        "thresholds": [
            threshold_for(wanted, sums.histograms[1], _independent(sums, 1)[0])
            for wanted in (
                WANTED_SENSITIVITIES if _has_two_classes(sums) and sums.has_scores else ()
            )
        ],
    }


def _calibration(sums: Sums) -> dict[str, Any]:
    bins = [
        CalibrationBin(probability=total / UNIT / count, observed=true / count, images=int(count))
        for count, true, total in sums.totals["calibration"].T.tolist()
        if count
    ]
    error = sum(one.images * abs(one.probability - one.observed) for one in bins)
    return {
        "calibration": bins,
        "calibration_error": error / sums.accuracy.trials if bins else None,
    }
