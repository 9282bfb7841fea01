"""From the sites' counts on one fold to each model's value, for any weights of the sites."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedgant.common.config.settings import AREAS
from fedgant.common.evaluation.fold_reports import BINS, FoldReport, ranked_classes
from fedgant.common.evaluation.intervals import Flags, Floats

_CELLS_AT_ONCE = 1 << 21
_MOST_EDGES = 3 * BINS
_BY_MIX = ("f1", "auprc")
"""The metrics that depend on how common each class is."""


@dataclass(frozen=True)
class Tested:
    """One bundle of models, and what the sites reported about it."""

    __test__ = False  # Its name would make pytest collect it.

    fold: int
    coalitions: Sequence[int]
    """For each model, a bit mask over the members, or -1 if it is to be ignored."""
    reports: Mapping[str, Any]
    """By client. Each is a `FoldReport` or, in a private run, a `NoisyReport`."""
    generated: Sequence[float] | None = None
    """Each model's balanced accuracy on GANT's test set."""


class Fold:
    """The models of one fold that the same sites have all tested, so that they can be compared.

    A weighting has a number for each of the run's clients, by which its counts are multiplied.
    """

    def __init__(self, bundles: Sequence[Tested], clients: Sequence[str], metric: str) -> None:
        names = commonest_testers(bundles)
        self._bundles = [one for one in bundles if names <= one.reports.keys()]
        self._metric = metric
        self.has_tested: Flags = np.array([client in names for client in clients])
        self._names = [client for client in clients if client in names]
        masks = [mask for one in self._bundles for mask in one.coalitions]
        self._is_kept = np.array([mask >= 0 for mask in masks], bool)
        self.coalitions = [mask for mask in masks if mask >= 0]
        first = [self._bundles[0].reports[name] for name in self._names]
        self.is_multi_label = first[0].is_multi_label
        self.own: Floats = np.zeros((len(clients), first[0].own.shape[1]))
        """Clients x classes: the test images that have the class."""
        self.images: Floats = np.zeros(len(clients))
        self.own[self.has_tested] = [report.own.sum(0) for report in first]
        self.images[self.has_tested] = [report.images.sum() for report in first]
        generated = [
            np.full(len(one.coalitions), np.nan) if one.generated is None else one.generated
            for one in self._bundles
        ]
        self.generated: Floats = np.concatenate(generated)[self._is_kept]

    @property
    def is_usable(self) -> bool:
        """Whether it has a model, and labels that define the metric."""
        sides = self._sides(np.ones(len(self.images)))
        value = _figure(np.stack([sides, sides], -1), self._metric, self.is_multi_label)
        return bool(self.coalitions and np.isfinite(value))

    def values(self, weightings: Floats, mix: Floats) -> Floats:
        """Weightings x models. Each class stays as common as under the weighting `mix`."""
        weights, parts = weightings[:, self.has_tested], []
        factors = np.array([self._to_mix(weighting, mix) for weighting in weightings])[:, None]
        for by_site in self._counts(len(weights)):
            pooled = np.tensordot(weights, [counts.sum(1) for counts in by_site], 1)
            parts.append(_figure(pooled * factors, self._metric, self.is_multi_label))
        return np.concatenate(parts, 1)[:, self._is_kept]

    def influences(self, weighting: Floats, mix: Floats) -> Floats:
        """Blocks x models. The squares add up to a value's variance from the test images."""
        parts = []
        for by_site in self._counts(1):
            blocks = self._pooled(by_site, weighting).swapaxes(0, 1) * self._to_mix(weighting, mix)
            # A jackknife that takes out only half a block, and so never a whole class.
            parts.append(2 * _figure(blocks.sum(0) - blocks / 2, self._metric, self.is_multi_label))
        moved = np.concatenate(parts, 1)[:, self._is_kept]
        influences: Floats = (moved - moved.mean(0)) * (1 - 1 / len(moved)) ** 0.5
        return influences

    def found(self, weighting: Floats) -> Floats:
        """Models x classes: the weighted number of test images whose class is found."""
        parts = [
            self._pooled((one.reports[name].found.sum(1) for name in self._names), weighting)
            for one in self._bundles
        ]
        return np.concatenate(parts).compress(self._is_kept, 0)

    def _sides(self, weighting: Floats) -> Floats:
        """2 x classes: each class's own images, and the others."""
        own, ranked = weighting @ self.own, ranked_classes(self.own.shape[1], self.is_multi_label)
        sides = np.stack([own, weighting @ (self.images[:, None] - self.own)])
        return sides[:, ranked.start :] if self._metric in AREAS else sides

    def _to_mix(self, weighting: Floats, mix: Floats) -> Floats:
        """2 x classes x 1: the factors that bring a weighting's counts to the other's totals."""
        if self._metric not in _BY_MIX:
            return np.ones((1, 1, 1))
        return ratio(self._sides(mix), self._sides(weighting))[..., None]

    def _pooled(self, by_site: Iterator[Floats], weighting: Floats) -> Floats:
        weighted = (w * one for w, one in zip(weighting[self.has_tested], by_site, strict=True))
        return np.asarray(sum(weighted))

    def _counts(self, copies: int) -> Iterator[Iterator[Floats]]:
        """For a few models at a time, each site's models x blocks x 2 x classes x bins.

        The two sides are a class's own images and the others. Without scores there are two bins:
        the images for which the class is not given, and those for which it is.
        """
        cells = 2 * self.own.shape[1] * (_MOST_EDGES if self._metric in AREAS else 2)
        step = max(_CELLS_AT_ONCE // cells // max(copies, len(self._names), 8), 1)
        for bundle in self._bundles:
            reports = [bundle.reports[name] for name in self._names]
            for start in range(0, len(bundle.coalitions), step):
                counted = _by_score if self._metric in AREAS else _by_answer
                yield counted(reports, slice(start, start + step))


def commonest_testers(bundles: Sequence[Tested]) -> frozenset[str]:
    """The sites that leave most reports usable, given that each must have tested every bundle."""
    testers = [frozenset(one.reports) for one in bundles]

    def usable(names: frozenset[str]) -> int:
        kept = (one for one, own in zip(bundles, testers, strict=True) if names <= own)
        return sum(mask >= 0 for one in kept for mask in one.coalitions) ** 2 * len(names)

    choices = [frozenset.intersection(*testers), *testers]
    return max(dict.fromkeys(filter(None, choices)), key=usable)


def _by_answer(reports: Sequence[FoldReport], models: slice) -> Iterator[Floats]:
    for report in reports:
        own, found = report.own.astype(float), report.found[models]
        mistaken = np.zeros_like(found) if report.mistaken is None else report.mistaken[models]
        given = np.stack([found, mistaken], 2).astype(float)
        yield np.stack([np.stack([own, report.images[:, None] - own], 1) - given, given], -1)


def _by_score(reports: Sequence[FoldReport], models: slice) -> Iterator[Floats]:
    """Moves every site's counts to one grid, as if they were spread evenly within each bin."""
    every = np.sort(np.concatenate([report.edges(models) for report in reports], 2))
    count = min(every.shape[2], _MOST_EDGES)
    shared = every[..., np.arange(count) * (every.shape[2] - 1) // (count - 1)]
    for report in reports:
        assert report.histograms is not None
        edges, counts = report.edges(models), report.histograms[models].astype(float)
        places = ((shared - edges[..., :1]) / (edges[..., 1:2] - edges[..., :1])).clip(0, BINS)
        places = places[:, None, None]
        bins = np.minimum(places.astype(np.int64), BINS - 1)
        below = np.take_along_axis(counts.cumsum(4), bins, 4)
        yield np.diff(below - (bins + 1 - places) * np.take_along_axis(counts, bins, 4))


def ratio(above: Floats | float, below: Floats) -> Floats:
    """It is 0 where there is nothing to divide by."""
    return above / np.where(below > 0, below, np.inf)


def _figure(counts: Floats, metric: str, is_multi_label: bool) -> Floats:
    """The metric as `value_of` defines it, from ... x 2 x classes x bins."""
    own, others = counts[..., 0, :, :], counts[..., 1, :, :]
    positives, negatives = own.sum(-1), others.sum(-1)
    is_defined, fewest = (positives > 0) & (negatives > 0), 1
    if metric == "auroc":
        terms = ratio((own * (others.cumsum(-1) - others / 2)).sum(-1), positives * negatives)
    elif metric == "auprc":
        found, mistaken = (
            side[..., ::-1].cumsum(-1)[..., ::-1] - side / 2 for side in (own, others)
        )
        terms = ratio((own * ratio(found, found + mistaken)).sum(-1), positives)
    elif metric == "f1":
        terms = ratio(2 * own[..., 1], positives + own[..., 1] + others[..., 1])
        is_defined = positives > 0
        is_defined[..., : ranked_classes(own.shape[-2], is_multi_label).start] = False
    elif is_multi_label:
        terms = (ratio(own[..., 1], positives) + ratio(others[..., 0], negatives)) / 2
    else:
        terms, is_defined, fewest = ratio(own[..., 1], positives), positives > 0, 2
    defined = is_defined.sum(-1)
    return np.where(defined >= fewest, ratio((terms * is_defined).sum(-1), defined), np.nan)
