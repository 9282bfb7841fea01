"""The game of a private run, whose reports are noisy counts by band of classes."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedgant.common.evaluation.intervals import Flags, Floats
from fedgant.common.privacy.noisy_reports import Bands, NoisyReport
from fedgant.server.logic.members import Member
from fedgant.server.scoring.retraining.game import Game
from fedgant.server.scoring.retraining.pooling import Fold, Tested, commonest_testers, ratio

_CLEAR = 3.0
"""A band counts if its images, over all sites and folds, are so many deviations above none."""
_LEAST_RATE = 0.1
"""No model is taken to be surer than this, in the luck of its test images."""
_UNLIKE = 0.2


def hold_unlike_classes(histograms: Sequence[Sequence[int]]) -> bool:
    """Whether, on average, over a fifth of a class is at other sites than their sizes suggest.

    An average of such sites' models is far worse than what they would train together.
    """
    counts = np.array(histograms, float)
    if not counts.any():
        return False
    counts = counts[:, counts.any(0)]
    sizes = counts.sum(1, keepdims=True) / counts.sum()
    return bool(abs(counts / counts.sum(0) - sizes).sum(0).mean() / 2 > _UNLIKE)


class NoisyGame(Game):
    """Its `own` is by band. A band that the noise hides is in no value."""

    def __init__(
        self,
        members: Sequence[Member],
        tested: Sequence[Tested],
        bands: Bands,
        is_untrained: bool = False,
    ) -> None:
        self.bands = bands
        super().__init__(members, tested, "balanced-accuracy", is_untrained)

    def _folds_of(self, by_fold: Sequence[Sequence[Tested]]) -> Sequence[Fold]:
        folds = [_NoisyFold(bundles, self.clients, self.bands) for bundles in by_fold]
        if not folds:
            self.is_counted: Flags = np.zeros(len(self.bands.of_class), bool)
            """For each class."""
            return []
        # A site's folds are equally large but for chance, which is far less than the noise.
        times = np.sum([fold.has_tested for fold in folds], 0)[:, None]
        totals = ratio(np.sum([fold.totals for fold in folds], 0), times)
        variances = ratio(np.sum([fold.of_totals for fold in folds], 0)[:, None], times**2)
        self._noise = float(np.sqrt(variances.max() * len(self.bands.sizes)) * len(folds))
        is_clear = totals.sum(0) > _CLEAR * np.sqrt(variances.sum())
        self.is_counted = is_clear[self.bands.of_class]
        for fold in folds:
            fold.settle(totals, variances[:, 0], self.bands.sizes * is_clear)
        return folds

    @property
    def is_swamped(self) -> bool:
        """Whether reports have come, and the noise leaves fewer than two classes to go by."""
        return any(one.reports for one in self.tested) and bool(self.is_counted.sum() < 2)

    @property
    def testers(self) -> int:
        """The noise may hide a member's images, so each that has reported counts."""
        has_tested = np.any([fold.has_tested for fold in self.folds], 0)
        return int(np.count_nonzero(self.belongs @ has_tested))

    @cached_property
    def weighting(self) -> Floats:
        """The cap allows for the noise, which could make the median site look empty."""
        images, noise = self.images, self._noise
        most = 2 * (np.median(images[images > 0]) + noise)
        # One whose count the noise has taken below 0 still weighs 1, or the sums would be biased.
        weighting: Floats = most / np.maximum(images, most)
        return weighting

    @cached_property
    def _guess(self) -> float | None:
        return 1 / len(self.bands.of_class) if self._is_untrained else None

    @property
    def knows_who_holds_what(self) -> bool:
        return bool(self.bands.sizes.max() == 1)

    def variances_alone(self, variances: Floats, parts: Floats) -> Floats:
        # A small site adds as much noise as a large one.
        return ratio(variances, parts**2)


class _NoisyFold(Fold):
    """It has nothing by class, so it cannot give `found`."""

    def __init__(self, bundles: Sequence[Tested], clients: Sequence[str], bands: Bands) -> None:
        names = commonest_testers(bundles)
        bundles = [one for one in bundles if names <= one.reports.keys()]
        self.has_tested = np.array([client in names for client in clients])
        self.coalitions = [mask for one in bundles for mask in one.coalitions]
        self.generated = np.concatenate(
            [one.generated or np.full(len(one.coalitions), np.nan) for one in bundles]
        )
        shape = len(clients), len(self.coalitions), len(bands.sizes)
        self._leads, self.totals = np.zeros(shape), np.zeros(shape[::2])
        self._of_leads, self.of_totals = np.zeros((2, len(clients)))
        """The variances of each client's noise."""
        for place in np.flatnonzero(self.has_tested).tolist():
            own: list[NoisyReport] = [one.reports[clients[place]] for one in bundles]
            self.totals[place] = own[0].totals.array
            self._leads[place].flat = np.concatenate([report.leads.array for report in own])
            self.of_totals[place] = own[0].totals.deviation ** 2
            self._of_leads[place] = max(report.leads.deviation for report in own) ** 2

    def settle(self, totals: Floats, variances: Floats, sizes: Floats) -> None:
        """Takes the clients' totals as all folds show them, and each band's number of classes."""
        self.totals, self.of_totals = totals * self.has_tested[:, None], variances * self.has_tested
        self._parts, self._classes = ratio(sizes, sizes.sum()), sizes.sum()
        self.own = self.totals.clip(0) * (sizes > 0)
        self.images = self.own.sum(1)

    @property
    def is_usable(self) -> bool:
        return bool(self._classes > 1 and self.images.any())

    def _sizes(self, weightings: Floats) -> Floats:
        """Weightings x bands. Without some sites, the noise may leave a band next to nothing."""
        least = np.sqrt(np.square(weightings) @ self.of_totals)[:, None]
        sizes: Floats = np.maximum(weightings @ self.totals, least)
        return sizes

    def _rates(self, weightings: Floats) -> Floats:
        """Weightings x models x bands. They are not clamped, since that would bias their mean."""
        leads = np.tensordot(weightings, self._leads, 1)
        return (1 + ratio(leads, self._sizes(weightings)[:, None])) / 2

    def values(self, weightings: Floats, mix: Floats) -> Floats:
        return self._rates(weightings) @ self._parts

    def influences(self, weighting: Floats, mix: Floats) -> Floats:
        """A row for each model's own noise and luck, and one for the noise in each band's total."""
        sizes, rates = self._sizes(weighting[None])[0], self._rates(weighting[None])[0]
        likely = rates.clip(_LEAST_RATE, 1 - _LEAST_RATE)
        luck = 4 * likely * (1 - likely) * (np.square(weighting) @ self.own)
        scales = ratio(self._parts, 2 * sizes)
        own = np.sqrt((luck + np.square(weighting) @ self._of_leads) @ np.square(scales))
        shared = (
            (2 * rates.clip(0, 1) - 1) * scales * np.sqrt(np.square(weighting) @ self.of_totals)
        )
        return np.vstack([np.diag(own), shared.T])
