"""The measured coalitions of all folds as one game, whose values depend on the sites' weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from fedgant.common.evaluation.fold_reports import FoldReport
from fedgant.common.evaluation.intervals import Flags, Floats
from fedgant.server.logic.members import Member
from fedgant.server.scoring.retraining.pooling import Fold, Tested, ratio
from fedgant.server.scoring.retraining.regression import Regression

SMALLEST_GAIN = 0.005
"""No test is taken to tell a smaller gain in the metric from none."""
_MOST_IMAGES = 2.0
"""No site weighs more than one with this many times the median number of test images."""


class Game:
    """It has a row for each model of each fold. A weighting has a number for each of `clients`."""

    def __init__(
        self,
        members: Sequence[Member],
        tested: Sequence[Tested],
        metric: str,
        is_untrained: bool = False,
    ) -> None:
        self.members, self.tested, self.metric = members, tested, metric
        self._is_untrained = is_untrained
        self.clients = [client for member in members for client in member.clients]
        self.belongs: Flags = np.array([[c in m.clients for c in self.clients] for m in members])
        """Members x clients."""
        reported = [one for one in _on_the_same_images(tested, self.clients) if one.reports]
        self.absent = {c for one in reported for c in self.clients if c not in one.reports}
        """The clients that left a report out."""
        numbers = sorted({one.fold for one in reported})
        folds = self._folds_of([[one for one in reported if one.fold == n] for n in numbers])
        self.folds = [fold for fold in folds if fold.is_usable]
        self.coalitions = [mask for fold in self.folds for mask in fold.coalitions]
        self.fold_of = np.array([n for n, fold in enumerate(self.folds) for _ in fold.coalitions])
        self.sizes = np.array([mask.bit_count() for mask in self.coalitions])
        self.inside: Flags = np.array(
            [[mask >> k & 1 for mask in self.coalitions] for k in range(len(members))], bool
        )
        """Members x rows."""

    def _folds_of(self, by_fold: Sequence[Sequence[Tested]]) -> Sequence[Fold]:
        return [Fold(bundles, self.clients, self.metric) for bundles in by_fold]

    @property
    def is_measured(self) -> bool:
        """Nothing below is defined without the starting model and a trained one."""
        return 0 in self.coalitions and any(self.coalitions)

    @cached_property
    def regression(self) -> Regression:
        return Regression(self.inside.T[self.sizes > 0], self.fold_of[self.sizes > 0])

    @cached_property
    def own(self) -> Floats:
        """Clients x classes: the test images of all folds."""
        return np.asarray(sum(fold.own for fold in self.folds))

    @cached_property
    def images(self) -> Floats:
        return np.asarray(sum(fold.images for fold in self.folds))

    @cached_property
    def weighting(self) -> Floats:
        """That with every site believed. Under any other, each class stays as common as in it."""
        images = self.images
        return np.minimum(ratio(_MOST_IMAGES * np.median(images[images > 0]), images), 1)

    @property
    def is_absent(self) -> Flags:
        """For each member: whether a client of it left a report out."""
        return np.asarray(self.belongs @ np.isin(self.clients, list(self.absent)))

    @property
    def testers(self) -> int:
        """How many members have test images."""
        return int(np.count_nonzero(self.belongs @ self.images))

    @cached_property
    def generated(self) -> Floats | None:
        """Each row's value on GANT's test set."""
        values: Floats = np.concatenate([fold.generated for fold in self.folds])
        return values if np.isfinite(values).all() else None

    def rows_of(self, coalition: int) -> Flags:
        return np.array([mask == coalition for mask in self.coalitions])

    def values(self, weightings: Floats) -> Floats:
        """Weightings x rows."""
        values = np.concatenate([fold.values(weightings, self.weighting) for fold in self.folds], 1)
        return values if self._guess is None else np.where(self.sizes == 0, self._guess, values)

    @cached_property
    def _guess(self) -> float | None:
        """What an untrained start is worth on average. Its own luck would move every share."""
        if not self._is_untrained or self.metric not in ("balanced-accuracy", "auroc"):
            return None
        has_two_sides = self.metric == "auroc" or self.folds[0].is_multi_label
        return 0.5 if has_two_sides else 1 / int(self.own.shape[1])

    def influences(self, weighting: Floats) -> Floats:
        """The blocks of all folds x rows."""
        parts = [fold.influences(weighting, self.weighting) for fold in self.folds]
        influences = np.zeros((len(parts), max(map(len, parts)), len(self.coalitions)))
        for number, part in enumerate(parts):
            influences[number][: len(part), self.fold_of == number] = part
        if self._guess is not None:
            influences[..., self.sizes == 0] = 0
        return influences.reshape(-1, len(self.coalitions))

    @property
    def knows_who_holds_what(self) -> bool:
        """Without that, a site with classes of its own looks like one that lies."""
        return True

    def variances_alone(self, variances: Floats, parts: Floats) -> Floats:
        """From those on all test images, to those on a member's part of them."""
        return ratio(variances, parts)

    def gains(self, values: Floats) -> Floats:
        """For the rows of trained models: how much more each is worth than the starting model."""
        is_start, gains = self.sizes == 0, values.copy()
        for number in range(len(self.folds)):
            rows = self.fold_of == number
            starts = rows & is_start if (rows & is_start).any() else is_start
            gains[..., rows] -= values[..., starts].mean(-1, keepdims=True)
        return gains[..., ~is_start]

    def shapley(self, values: Floats) -> Floats:
        """From ... x rows to ... x members."""
        return self.gains(values) @ self.regression.weights.T


def _on_the_same_images(tested: Sequence[Tested], clients: Sequence[str]) -> Iterator[Tested]:
    """Leaves out a report that counts other images than the client's first of that fold."""
    firsts: dict[tuple[int, str], FoldReport] = {}
    for bundle in tested:
        kept = {}
        for name in filter(bundle.reports.__contains__, clients):
            own = bundle.reports[name]
            first = firsts.setdefault((bundle.fold, name), own)
            if own.has_images_of(first):
                kept[name] = own
        yield replace(bundle, reports=kept)
