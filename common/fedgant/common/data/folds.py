"""A client's folds, each of which tests the models that trained on its other images."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedgant.common.data.groups import (
    IF_NOT_PATIENTS,
    Identities,
    class_counts,
    has_groups,
    holders_of,
)
from fedgant.common.data.images import Images, Indices
from fedgant.common.plan import Plan
from fedgant.common.seeds import derive_seed
from fedgant.common.text import counted, listed

_NO_FOLD = -1
_LARGEST_GROUP = 2 / 3
"""A group with more of a client's training images is in no fold: too few would be left."""


@dataclass(frozen=True)
class Folds:
    """The fold of each of a client's images. The training images come first, then the held-out."""

    count: int
    training_images: int
    of_image: Tensor
    labels: Tensor
    groups: Tensor
    """The same for images that belong together, be it by their ids or as copies."""

    @staticmethod
    def cut(training: Images, held_out: Images | None, count: int, seed: int) -> "Folds":
        """Cuts by class and in whole groups, whatever the order of the images.

        A single fold holds the held-out images alone.
        """
        seed = derive_seed(seed, "folds")
        labels, groups = training.y.numpy(), Identities.of(training).shuffled(seed)
        sharing, largest = _Sharing(count), _LARGEST_GROUP * len(training) if count > 1 else 0
        folds = sharing.place(labels, groups, largest)
        if held_out:
            held_labels, held_groups = held_out.y.numpy(), Identities.of(held_out).shuffled(seed)
            folds = np.r_[folds, sharing.place(held_labels, held_groups, len(held_out))]
            labels = np.concatenate([labels, held_labels])
            groups = np.r_[groups, held_groups + len(training)]
        return Folds(count, len(training), *map(torch.tensor, (folds, labels, groups)))

    @staticmethod
    def of_run(training: Images, held_out: Images | None, plan: Plan) -> "Folds":
        """In a private run, each image's fold follows from its own group or pixels alone."""
        if not plan.privacy.epsilon:
            return Folds.cut(training, held_out, plan.retraining_folds, plan.seed)
        count, parts = plan.retraining_folds, [training, *([held_out] if held_out else [])]
        identities = Identities.join([Identities.of(images) for images in parts])
        folds = torch.tensor(identities.drawn(derive_seed(plan.seed, "folds")) * count).long()
        if count == 1:
            folds[: len(training)] = _NO_FOLD
        labels = torch.cat([images.y for images in parts])
        return Folds(count, len(training), folds, labels, torch.tensor(identities.linked()))

    def training_rows(self, fold: int) -> Tensor:
        return (self.of_image[: self.training_images] != fold).nonzero()[:, 0]

    def test_rows(self, fold: int) -> tuple[Tensor, Tensor]:
        """The fold's rows of the training images, and those of the held-out images."""
        own, held = (self.of_image == fold).tensor_split([self.training_images])
        return own.nonzero()[:, 0], held.nonzero()[:, 0]

    def test_set(self, fold: int) -> tuple[Tensor, Tensor | None]:
        """The labels in the order of `test_rows`, and the groups if any image has company."""
        labels, groups = self.labels[self.of_image == fold], self.groups[self.of_image == fold]
        return labels, groups if has_groups(groups) else None

    def histogram(self, fold: int, classes: int) -> list[int]:
        labels = self.labels[self.of_image == fold]
        counts = labels.sum(0) if labels.ndim == 2 else labels.bincount(minlength=classes)
        return counts.tolist()

    def warnings(self, classes: Sequence[str]) -> Iterator[str]:
        """What the way in which these images fall into folds costs their client."""
        is_tested = self.of_image != _NO_FOLD
        if self.count == 1:
            if not is_tested.any():
                yield (
                    "this client holds no images out, and scoring.folds is 1, so no model is "
                    "tested on images like its own. What it alone brings will not count. Give it "
                    "held-out images with --validation."
                )
            return
        if untested := int((~is_tested).sum()):
            yield (
                f"{untested:,} of this client's {counted(self.training_images, 'training image')} "
                "are of one group or copies of each other. Too few would be left to train on "
                "without them, so they test no model, and what they alone bring will not count. "
                f"{IF_NOT_PATIENTS}"
            )
        if not self.training_images:
            return
        own = slice(self.training_images)
        counts = class_counts(self.labels[own].numpy(), self.of_image[own].numpy() - _NO_FOLD)
        lone = [c for c, folds in holders_of(counts).items() if len(folds) == 1 and folds[0]]
        if names := [classes[label] for label in sorted(lone) if label >= 0]:
            yield (
                f"this client's images of {listed(names)} lie in one fold for each class, since a "
                "group stays whole. They are tested only on models that it trained without that "
                "class, so its share may be too low. Images of more patients would mend that."
            )


class _Sharing:
    """Gives each group to the fold with the least of its rarest class. The largest go first."""

    def __init__(self, count: int) -> None:
        self._sizes = [0] * count
        self._by_class: defaultdict[int, Counter[int]] = defaultdict(Counter)

    def place(self, labels: Indices, groups: Indices, largest: float) -> Indices:
        """The fold of each image. A group of more than `largest` images is in none."""
        counts, sizes = class_counts(labels, groups), np.bincount(groups).tolist()
        folds = [_NO_FOLD] * len(sizes)
        for label, holders in holders_of(counts).items():
            held = self._by_class[label]
            for group in sorted(holders, key=lambda g: (-counts[g][label], -sizes[g])):
                if folds[group] == _NO_FOLD and sizes[group] <= largest:
                    fold = min(range(len(self._sizes)), key=lambda f: (held[f], self._sizes[f]))
                    folds[group] = fold
                    self._sizes[fold] += sizes[group]
                    for its_label, count in counts[group].items():
                        self._by_class[its_label][fold] += count
        return np.array(folds)[groups]
