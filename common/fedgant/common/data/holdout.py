"""Which of a client's images it trains on, and which it holds out to test models on."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedgant.common import logs
from fedgant.common.data.groups import (
    IF_NOT_PATIENTS,
    Identities,
    Mask,
    class_counts,
    has_groups,
    holders_of,
)
from fedgant.common.data.images import Images, Indices
from fedgant.common.errors import InputError
from fedgant.common.plan import MIN_SAMPLES, Plan
from fedgant.common.seeds import derive_seed
from fedgant.common.text import counted

_logger = logs.get_logger(__name__)

_OVERSHOOT = 0.1
"""How much more of the images than was asked for may be held out, to give each class its part."""


def held_out_of_site(images: Images, plan: Plan, title: str) -> Mask:
    """In a private run, one image must not decide another's side, so no class is evened out.

    Either side may then be empty. A refusal would let a coordinator ask, by its choice of seed,
    whether a certain image is here.
    """
    if not plan.privacy.epsilon:
        return hold_out(images, plan.holdout, plan.seed, title)
    is_held = Identities.of(images).drawn(derive_seed(plan.seed, "holdout")) < plan.holdout
    if is_held.all() or not is_held.any():
        _logger.warning(
            f"Warning: a private run holds each patient out by chance, and that has left {title} "
            f"no image to {'train' if is_held.any() else 'test'} on. It needs more patients."
        )
    return is_held


def left_out_for_validation(
    training: Images, validation: Images, plan: Plan, title: str, other: str
) -> Mask:
    """As `in_validation`. In a private run, one image must not take others out of training."""
    if plan.privacy.epsilon and Identities.of(training).also_in(Identities.of(validation)).any():
        raise InputError(
            f"Some images of {title} are in its validation data, {other}, or are of a patient who "
            "is. In a private run the two must lie apart, so take those out of one of them."
        )
    return in_validation(training, validation, title, other)


def hold_out(images: Images, part: float, seed: int, title: str, by_row: bool = False) -> Mask:
    """Chooses about this part of each class, in whole groups, whatever the order of the images.

    No class is held out wholly, and one with two groups is on both sides if their sizes allow.
    `by_row` is for a shard, whose order is fixed. The coordinator must count the same, and its
    copy may have other ids, or decode a little differently.
    """
    groups = Identities.of(images).shuffled(derive_seed(seed, "holdout"), by_row)
    is_held = _Choice(images.y.numpy(), groups).make(part)[groups]
    if not is_held.any():
        doubt = f" {IF_NOT_PATIENTS}" if has_groups(images.groups) else ""
        raise InputError(
            f"evaluation.holdout cannot hold out any of {title}: {_why_not(images, groups)} Give "
            "it more images, or held-out ones of its own with --validation, or set "
            f"evaluation.holdout to 0.{doubt}"
        )
    return is_held


def in_validation(training: Images, validation: Images, title: str, other: str) -> Mask:
    """The training images to leave out, since they or their groups are in the validation data."""
    if (training.groups is None) != (validation.groups is None):
        _logger.warning(
            f"Warning: only one of {title} and its validation data, {other}, says which images "
            "belong together, so a patient who is in both would go unnoticed, and make the figures "
            "too good. Give the groups in both."
        )
    is_shared = Identities.of(training).also_in(Identities.of(validation))
    shared = int(is_shared.sum())
    found = (
        f"{shared:,} of the {len(training):,} training images of {title} are in its validation "
        f"data, {other}, or are of a patient who is"
    )
    if 2 * shared > len(training) or (shared and len(training) - shared < MIN_SAMPLES):
        doubt = f" {IF_NOT_PATIENTS}" if has_groups(training.groups) else ""
        raise InputError(
            f"{found}. Give --validation other patients' images, with ids of their own, or mark "
            f"rows as val in a `split` column, or leave it out and set evaluation.holdout.{doubt}"
        )
    if shared:
        _logger.warning(f"Warning: {found}. They are left out of training.")
    return is_shared


class _Choice:
    """Takes groups in their order, for the rarest class first, since it has the least choice."""

    def __init__(self, labels: Indices, groups: Indices) -> None:
        self._counts, self._sizes = class_counts(labels, groups), np.bincount(groups).tolist()
        self._holders = holders_of(self._counts)
        self._groups_left = {label: len(found) for label, found in self._holders.items()}
        self._is_held = [False] * len(self._sizes)
        self._held_by_class, self._held, self._images = Counter[int](), 0, len(groups)

    def make(self, part: float) -> Mask:
        settled = set[int]()
        for label, holders in self._holders.items():
            wanted = part * sum(self._counts[group][label] for group in holders)
            for group in holders:
                is_nearer = self._counts[group][label] < 2 * (wanted - self._held_by_class[label])
                if is_nearer and group not in settled:
                    self._take_first([group], part + _OVERSHOOT)
            if not self._held_by_class[label]:
                smallest_first = sorted(holders, key=lambda g: (g in settled, self._sizes[g]))
                self._take_first(smallest_first, 2 / 3)
            settled.update(holders)
        return np.array(self._is_held)

    def _take_first(self, groups: Iterable[int], largest_part: float) -> None:
        """Holds out the first that leaves enough images, and every class, to train on."""
        room = min(largest_part * self._images, self._images - MIN_SAMPLES) - self._held
        for group in groups:
            counts = self._counts[group]
            if self._sizes[group] <= room and all(self._groups_left[c] > 1 for c in counts):
                self._is_held[group] = True
                self._held += self._sizes[group]
                for label, count in counts.items():
                    self._groups_left[label] -= 1
                    self._held_by_class[label] += count
                return


def _why_not(images: Images, groups: Indices) -> str:
    count, held = int(groups.max()) + 1, counted(len(images), "image")
    if count == 1:
        kind = "copies of one" if images.groups is None else "of one patient, or copies of theirs"
        return f"its {held} are all {kind}, and stay together."
    among = "" if count == len(images) else f" in {count:,} groups"
    return f"it has {held}{among}, and must train on every class and on at least {MIN_SAMPLES}."
