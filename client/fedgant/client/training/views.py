"""A client's images as a frozen backbone sees them, computed once for all epochs and rounds.

A view is one fixed, augmented form of an image. Each epoch takes one of an image's views at random.
"""

import math
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from fedgant.client.training.augmentation import Augmenter
from fedgant.common.models.classifier import MAX_FEATURE_BYTES, Classifier
from fedgant.common.models.cut import NoCutError
from fedgant.common.plan import Plan
from fedgant.common.text import counted


@dataclass(frozen=True)
class Views:
    """The features of every view of a client's images."""

    features: Tensor
    """View after view, with a row for each image. The first view is not augmented."""
    count: int
    fingerprint: bytes
    """Of the backbone that gave them."""

    def are_of(self, classifier: Classifier) -> bool:
        return classifier.cut is not None and classifier.cut.fingerprint() == self.fingerprint

    def pick(self, images: Tensor, random: torch.Generator) -> Tensor:
        """The row of a random view for each of these images."""
        if self.count == 1:
            return images
        views = torch.randint(self.count, images.shape, generator=random)
        return views * (len(self.features) // self.count) + images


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


def make_views(
    classifier: Classifier, x: Tensor, count: int, seed: int, before_batch: Callable[[], None]
) -> Views:
    """Runs the backbone on `count` views of each image. `before_batch` may raise."""
    augmenter, device, size = Augmenter(classifier.images), classifier.device, classifier.batch_size
    random = torch.Generator().manual_seed(seed)

    def batches() -> Iterator[Tensor]:
        for draws in [[], *augmenter.draw_views(len(x), count, random, device)]:
            for batch in (slice(start, start + size) for start in range(0, len(x), size)):
                before_batch()
                yield augmenter.apply(x[batch].to(device), draws, batch) if draws else x[batch]

    assert classifier.cut
    features = classifier.features(batches(), count * len(x))
    return Views(features, count, classifier.cut.fingerprint())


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
