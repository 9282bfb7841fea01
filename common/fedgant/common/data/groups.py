"""Which images belong together: those of one group, such as a patient, and exact copies."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedgant.common.data.images import Images, Indices

Mask = NDArray[np.bool_]

IF_NOT_PATIENTS = "If the groups are not patients, give their column another name."


@dataclass(frozen=True)
class Identities:
    """What shows that two images belong together, even if they are of different data sets."""

    pixels: Indices
    """A hash for each image. It is negative for one that links nothing."""
    groups: Indices
    """Negative for an image that has none."""

    @staticmethod
    def of(images: Images) -> "Identities":
        groups = np.full(len(images), -1) if images.groups is None else images.groups.numpy()
        hashes = np.empty(len(images), np.int64)
        for row, image in enumerate(images.x.numpy()):
            content = image.tobytes()
            # Many patients' scans have an all-black slice, which must not make them one group.
            is_blank = groups[row] >= 0 and content[1:] == content[:-1]
            hashes[row] = -1 if is_blank else int.from_bytes(hashlib.sha256(content).digest()[:7])
        return Identities(hashes, groups)

    @staticmethod
    def join(parts: Sequence["Identities"]) -> "Identities":
        pixels, groups = [part.pixels for part in parts], [part.groups for part in parts]
        return Identities(np.concatenate(pixels), np.concatenate(groups))

    def select(self, which: Mask) -> "Identities":
        return Identities(self.pixels[which], self.groups[which])

    def linked(self) -> Indices:
        """Numbers the groups from 0. A copy joins two, and an image with none is a group itself."""
        numbers = np.unique(_or_own(self.groups), return_inverse=True)[1]
        _, first, same = np.unique(_or_own(self.pixels), return_index=True, return_inverse=True)
        parent = np.arange(len(numbers))

        def root(number: int) -> int:
            while parent[number] != number:
                parent[number] = parent[parent[number]]
                number = parent[number]
            return number

        originals = numbers[first[same]]
        for row in np.flatnonzero(originals != numbers):
            parent[root(numbers[row])] = root(originals[row])
        while not np.array_equal(above := parent[parent], parent):
            parent = above
        return np.unique(parent[numbers], return_inverse=True)[1]

    def shuffled(self, seed: int, by_row: bool = False) -> Indices:
        """As `linked`, in an order that depends only on the seed and the groups' ids or pixels.

        With `by_row` it depends on the seed and the order of the images instead.
        """
        groups, by_content = self.linked(), np.where(self.groups >= 0, self.groups, self.pixels)
        keys = np.zeros(groups.max() + 1, np.int64)
        np.maximum.at(keys, groups, np.arange(len(groups)) if by_row else by_content)
        return _mixed(keys, seed).argsort(kind="stable").argsort()[groups]

    def drawn(self, seed: int) -> NDArray[np.float64]:
        """A value from 0 to 1 for each image, by its own group or pixels and by no other image."""
        keys = np.where(self.groups >= 0, self.groups, self.pixels)
        return (_mixed(keys, seed) >> np.uint64(11)) / 2**53

    def also_in(self, other: "Identities") -> Mask:
        """For each image, whether it or one that it belongs with is in the other set."""
        own, others = np.split(Identities.join([self, other]).linked(), [len(self.pixels)])
        return np.isin(own, others)


def class_counts(labels: Indices, groups: Indices) -> list[dict[int, int]]:
    """For each group, its images in each of its classes. The groups are numbered from 0.

    Multi-label images with no class count under the class -1.
    """
    if labels.ndim == 2:
        rows, classes = np.nonzero(labels)
        bare = np.flatnonzero(~labels.any(1))
        groups, labels = groups[np.r_[rows, bare]], np.r_[classes, np.full(len(bare), -1)]
    counts: list[dict[int, int]] = [{} for _ in range(groups.max() + 1)]
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        counts[group][label] = counts[group].get(label, 0) + 1
    return counts


def holders_of(counts: list[dict[int, int]]) -> dict[int, list[int]]:
    """The groups that hold each class, in order. The class with the fewest comes first."""
    holders: dict[int, list[int]] = {}
    for group, its_counts in enumerate(counts):
        for label in its_counts:
            holders.setdefault(label, []).append(group)
    return dict(sorted(holders.items(), key=lambda item: (len(item[1]), item[0])))


def has_groups(groups: Indices | Tensor | None) -> bool:
    """Whether any two images belong together."""
    return groups is not None and len(np.unique(groups)) < len(groups)


def mirrors_labels(labels: Indices, groups: Indices) -> bool:
    """Whether over a quarter of the images are of classes that lie within one group each.

    A `group` column of `case` and `control` does that. No split by groups can divide such a class.
    """
    if labels.ndim == 2:
        return False
    classes = np.unique(np.stack([labels, groups]), axis=1)[0]
    return bool(4 * (np.bincount(classes)[labels] == 1).sum() > len(labels))


def groups_by_class(images: Images, classes: int) -> list[int]:
    """How many groups have an image of each class. Without groups, each image is one."""
    if images.groups is None or not len(images):
        return images.histogram(classes)
    numbers = np.unique(images.groups.numpy(), return_inverse=True)[1]
    holders = holders_of(class_counts(images.y.numpy(), numbers))
    return [len(holders.get(label, ())) for label in range(classes)]


def _mixed(keys: Indices, seed: int) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64 (Steele et al., 2014)."""
    mixed = (keys.astype(np.uint64) ^ np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return mixed


def _or_own(numbers: Indices) -> Indices:
    """Gives each negative entry a number that no other has."""
    return np.where(numbers >= 0, numbers, -1 - np.arange(len(numbers)))
