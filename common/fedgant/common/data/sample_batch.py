"""Which images a client shares for scoring, and which are left for its audition.

The batch should cover the rare classes and many groups, but each group in it is lost to the
audition. benchmarks/scores/batches.py measures the balance that is struck here.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedgant.common import logs
from fedgant.common.data.groups import (
    IF_NOT_PATIENTS,
    Identities,
    Mask,
    class_counts,
    has_groups,
    holders_of,
    mirrors_labels,
)
from fedgant.common.data.images import Images, Indices
from fedgant.common.text import counted

_logger = logs.get_logger(__name__)

_PART_OF_A_CLASS = 1 / 3
"""The most of a class's images, or groups, that is shared by choice."""
_PART_OF_THE_IMAGES = 1 / 4
"""The most that the audition loses by choice, with the shared images' groups."""


def choose_batch(data: Images, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The rows of the sample batch, and those to audition on."""
    order = _with_rare_classes(by_label_mix(data, seed), data.y, count)
    labels = data.y.numpy()
    groups = Identities.of(data).linked() if count and has_groups(data.groups) else None
    if groups is None or (fewest := _fewest_groups(labels, groups, count)) is None:
        return order[:count], apart_from(order[:count], order[count:], data)
    quotas = np.bincount(labels[order[:count].numpy()], minlength=labels.max() + 1).clip(1)
    random = np.random.RandomState(seed)
    shuffled = random.permutation(groups.max() + 1)[groups]
    is_taken = _Groups(labels, shuffled, count).take(quotas)[shuffled]
    if is_taken.sum() < count:
        is_taken = fewest[groups]
    rows = random.permutation(np.flatnonzero(is_taken))
    # Within a class, every group gives an image before any gives a second.
    rows = rows[_places(groups[rows] * len(quotas) + labels[rows]).argsort(kind="stable")]
    rows = rows[(_places(labels[rows]) / quotas[labels[rows]]).argsort(kind="stable")[:count]]
    return torch.tensor(rows), torch.tensor(np.flatnonzero(~np.isin(groups, groups[rows])))


def spared(data: Images, is_shareable: Mask) -> Tensor:
    """The shareable rows that a batch may be drawn from, which do not depend on the seed.

    Consent may cover all of a rare class, and an audition without that class would cost the site
    its share. So these are in at most a third of any class's groups, or in one of two, unless
    that leaves none at all.
    """
    labels, groups = data.y.numpy(), Identities.of(data).linked()
    counts = class_counts(labels, groups)
    holders = holders_of(counts)
    room = {c: max(int(len(own) * _PART_OF_A_CLASS), len(own) > 1) for c, own in holders.items()}
    is_taken = np.zeros(len(counts), bool)
    for group in np.random.RandomState(0).permutation(np.unique(groups[is_shareable])):
        if all(room[label] for label in counts[group]):
            is_taken[group] = True
            room |= {label: room[label] - 1 for label in counts[group]}
    is_spared = is_shareable & is_taken[groups] if is_taken.any() else is_shareable
    return torch.tensor(np.flatnonzero(is_spared))


def beside_batch(data: Images, batch: Tensor, count: int, seed: int) -> Tensor:
    """The rows to audition on, beside a batch that may be smaller than the `count` asked for.

    They are no more than a full batch would leave, so that sharing less gains a site nothing.
    """
    order = by_label_mix(data, seed)
    return apart_from(batch, order[~torch.isin(order, batch)], data)[: len(data) - count]


def warn_of_too_few_groups(data: Images, count: int, title: str) -> None:
    """Warns if the batch must be chosen image by image, which does not depend on the seed."""
    if not (count and has_groups(data.groups)):
        return
    groups = Identities.of(data).linked()
    if _fewest_groups(data.y.numpy(), groups, count) is None:
        _logger.warning(
            f"Warning: the {len(data):,} training images of {title} are in "
            f"{counted(int(groups.max()) + 1, 'group')}, which is too few, or too uneven, to share "
            "some for scoring and audition on the others. So its audition may train on a shared "
            f"patient's other images, and its share may come out too high. {IF_NOT_PATIENTS}"
        )


def by_label_mix(data: Images, seed: int) -> Tensor:
    """All rows, so that the first have one of each class, and any number follows the label mix."""
    shuffled = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    labels = data.y[shuffled].numpy()
    return shuffled[(_places(labels) / np.bincount(labels)[labels]).argsort(kind="stable")]


def apart_from(batch: Tensor, rest: Tensor, data: Images) -> Tensor:
    """The rest, less the batch's groups or else just its copies, unless too little would remain."""
    if not len(batch):
        return rest
    for linking in (data, replace(data, groups=None)):
        groups = torch.tensor(Identities.of(linking).linked())
        is_apart = ~torch.isin(groups[rest], groups[batch])
        if 2 * is_apart.sum() >= len(rest):
            return rest[is_apart]
    return rest


def _with_rare_classes(order: Tensor, y: Tensor, count: int) -> Tensor:
    """Moves images of the rare classes forward, until each has half of an equal part."""
    labels = y[order].numpy()
    sizes, places = np.bincount(labels), _places(labels)
    floors = np.minimum(count // (2 * np.count_nonzero(sizes)), sizes * _PART_OF_A_CLASS // 1)
    is_due = places < np.maximum(floors[labels], 1)
    if count < np.count_nonzero(sizes) or not is_due[count:].any():
        return order
    return order[(~is_due).argsort(kind="stable")]


class _Groups:
    """The groups that the audition gives up, which are never over half of any class's."""

    def __init__(self, labels: Indices, groups: Indices, count: int) -> None:
        self._counts, self._sizes = class_counts(labels, groups), np.bincount(groups)
        self._holders = holders_of(self._counts)
        self._count, self._lost, self._taken = count, 0, Counter[int]()
        self._is_taken = np.zeros(len(self._sizes), bool)
        # The report's check of an audition's length counts on half of the rest.
        self._most_lost = count + (len(labels) - count) // 2

    def take(self, quotas: Indices) -> Mask:
        """Takes a group of each class in turn, up to one for each image of the class's quota.

        A class's first group may cost more than is given up by choice.
        """
        by_choice = _PART_OF_THE_IMAGES * self._sizes.sum()
        # Equally rare classes come in a random order, so that sites do not all skip the same.
        rarest_first = sorted(self._holders.items(), key=lambda item: (len(item[1]), item[1][0]))
        waiting = {label: iter(holders) for label, holders in rarest_first}
        turns = [(n / quotas[label], n, label) for label in waiting for n in range(quotas[label])]
        for _, number, label in sorted(turns, key=lambda turn: turn[0]):
            if self._taken[label] > number:
                continue
            has_room = self._take_first(waiting[label], by_choice, _PART_OF_A_CLASS)
            if not (has_room or self._taken[label]):
                smallest_first = sorted(self._holders[label], key=self._sizes.__getitem__)
                self._take_first(smallest_first, self._most_lost, 1 / 2)
        return self.fill(range(len(self._sizes)))

    def fill(self, groups: Iterable[int]) -> Mask:
        """Takes more, if those so far have too few images for the batch."""
        waiting = iter(groups)
        while self._lost < self._count and self._take_first(waiting, self._most_lost, 1 / 2):
            pass
        return self._is_taken

    def _take_first(self, groups: Iterable[int], most_lost: float, part: float) -> bool:
        for group in groups:
            classes = self._counts[group]
            if (
                not self._is_taken[group]
                and self._lost + self._sizes[group] <= most_lost
                and all(self._taken[c] + 1 <= part * len(self._holders[c]) for c in classes)
            ):
                self._is_taken[group] = True
                self._lost += self._sizes[group]
                self._taken.update(classes.keys())
                return True
        return False


def _fewest_groups(labels: Indices, groups: Indices, count: int) -> Mask | None:
    """Groups that fill the batch, and that the audition can spare. None if there are none."""
    if mirrors_labels(labels, groups):
        return None
    sizes = np.bincount(groups)
    is_taken = _Groups(labels, groups, count).fill((-sizes).argsort(kind="stable"))
    return is_taken if sizes[is_taken].sum() >= count else None


def _places(keys: Indices) -> Indices:
    """For each entry, how many equal ones come before it."""
    order = keys.argsort(kind="stable")
    places = np.empty(len(keys), np.int64)
    places[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return places
