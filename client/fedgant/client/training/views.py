"""A client's images as a frozen backbone sees them, computed once for all epochs and rounds.

A view is one fixed, augmented form of an image. Each epoch takes one of an image's views at random.
"""

import math
import secrets
from collections.abc import Callable, Set

import torch
from torch import Tensor

from fedgant.client.training.augmentation import Augmenter
from fedgant.common.models.classifier import MAX_FEATURE_BYTES, Classifier
from fedgant.common.models.cut import NoCutError
from fedgant.common.plan import Plan
from fedgant.common.text import counted


class Views:
    """The features of every view of a client's images."""

    def __init__(self, classifier: Classifier, x: Tensor, count: int, seed: int | None) -> None:
        """Makes room for `count` views of each image, which `compute` fills.

        Private training gives no `seed`. The views are then secret, and no image can make
        `compute` give up, which would change how all the others train.
        """
        self._is_checked = seed is not None
        seed = secrets.randbits(63) if seed is None else seed
        cut = classifier.cut
        assert cut
        self.features = torch.empty(count * len(x), cut.values, dtype=cut.dtype)
        """View after view, with a row for each image. The first view is not augmented."""
        self._classifier, self._x, self._count = classifier, x, count
        self._fingerprint, self._done = cut.fingerprint(), 0
        self._augmenter, random = Augmenter(classifier.images), torch.Generator().manual_seed(seed)
        self._draws = self._augmenter.draw_views(len(x), count, random, classifier.device)

    @property
    def are_stale(self) -> bool:
        """Whether the model has another backbone by now."""
        cut = self._classifier.cut
        return cut is None or cut.fingerprint() != self._fingerprint

    @property
    def are_computed(self) -> bool:
        return self._done == len(self.features)

    def compute(self, before_batch: Callable[[], None]) -> None:
        """Runs the backbone. If `before_batch` raises, the next call goes on from there.

        So a client for which this takes longer than a round still gets to the end of it.
        """
        classifier = self._classifier
        while not self.are_computed:
            before_batch()
            view, start = divmod(self._done, len(self._x))
            batch = slice(start, start + classifier.batch_size)
            x = self._x[batch].to(classifier.device)
            if view:
                x = self._augmenter.apply(x, self._draws[view - 1], batch)
            self.features[self._done : self._done + len(x)] = classifier.features(
                x, self._is_checked
            )
            self._done += len(x)

    def pick(self, images: Tensor, random: torch.Generator) -> Tensor:
        """The row of a random view for each of these images."""
        if self._count == 1:
            return images
        return torch.randint(self._count, images.shape, generator=random) * len(self._x) + images


def count_views(classifier: Classifier, frozen: Set[str], plan: Plan, images: int) -> int:
    """How many views to keep of each image. It raises `NoCutError` if none can be kept.

    Neither the free memory nor the other clients of the process have a say, since the diffs depend
    on the answer.
    """
    if not plan.training.views:
        raise NoCutError("training.views is 0")
    if refusal := classifier.keep_features(frozen, for_training=True):
        raise NoCutError(refusal)
    assert classifier.cut
    count = Augmenter(classifier.images).count_views(plan.training.views)
    # One process may hold all the shards of a data set.
    limit = MAX_FEATURE_BYTES // (plan.sharding.shards if plan.sharding else 1)
    if (size := count * images * classifier.cut.bytes) > limit:
        raise NoCutError(
            f"their features would take {_megabytes(size)}, and the limit is "
            f"{_megabytes(limit)}. Freeze more layers{', or lower training.views' * (count > 1)}"
        )
    return count


def describe(classifier: Classifier, count: int, images: int) -> str:
    assert classifier.cut
    of = f"{count} fixed views of each image" if count > 1 else "each image"
    return (
        f"The frozen layers run once, on {of}, and the rest trains on what they give: "
        f"{counted(classifier.cut.values, 'feature')} each, and "
        f"{_megabytes(count * images * classifier.cut.bytes)} in all."
    )


def describe_refusal(refusal: NoCutError) -> str:
    return f"The frozen layers run again in every epoch, because {refusal}."


def _megabytes(size: int) -> str:
    return f"{math.ceil(size / 1e6):,} MB"
