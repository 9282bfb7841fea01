"""What the sites hold, by class and by group, and how it is split. No group is ever named."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedgant.cli.check.site import Site
from fedgant.cli.output.terminal import print_table, say
from fedgant.common.data.groups import groups_by_class
from fedgant.common.data.images import Images, Indices
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.text import counted, listed

_MOST_CLASS_ROWS = 100
_MOST_SPLIT_ROWS = 20
_UNEVEN = 4
"""How many times as common as the rarest class the commonest is, where that starts to matter."""


@dataclass(frozen=True)
class Counts:
    """Of one part of the data. The last entry of each array is for all classes together."""

    images: Indices
    groups: Indices
    """An image with no group counts as one."""

    @staticmethod
    def of(images: Images | None, classes: int, rows: Tensor | slice = slice(None)) -> "Counts":
        if images is None:
            return Counts(*np.zeros((2, classes + 1), np.int64))
        y = images.y[rows]
        groups = torch.arange(len(y)) if images.groups is None else images.groups[rows]
        labelled = Images(torch.empty(0), y, groups)
        return Counts(
            np.array([*labelled.histogram(classes), len(y)]),
            np.array([*groups_by_class(labelled, classes), len(groups.unique())]),
        )

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(self.images + other.images, self.groups + other.groups)


@dataclass(frozen=True)
class Split:
    """The counts of one site, or of several together."""

    training: Counts
    held_out: Counts
    shared: Counts
    auditioned: Counts

    @staticmethod
    def of(site: Site, plan: Plan) -> "Split":
        classes = len(plan.images.classes)
        return Split(
            Counts.of(site.images, classes),
            Counts.of(site.held_out, classes),
            Counts.of(site.samples, classes),
            Counts.of(None if plan.evidence == "none" else site.images, classes, site.auditioned),
        )

    def __add__(self, other: "Split") -> "Split":
        return Split(*(own + vars(other)[part] for part, own in vars(self).items()))

    @property
    def images(self) -> Indices:
        return self.training.images + self.held_out.images


def rare_class(images: Indices, spec: ImageSpec) -> int | None:
    """The rarest class that has images, if a model would gain much by never answering it."""
    counts, total = images[:-1], images[-1]
    if not counts.any():
        return None
    rarest = int(np.where(counts > 0, counts, total + 1).argmin())
    rival = total - counts[rarest] if spec.is_multi_label else counts.max()
    return rarest if rival >= _UNEVEN * counts[rarest] else None


def show_site(site: Site, split: Split, plan: Plan) -> None:
    say(f"{site.name}: {counted(int(split.images[-1]), 'image')}, all readable", "bold")
    _show_classes(split.images, plan.images)
    if site.options.data is not None or not plan.has_public_shards:
        _show_groups(site)
    _show_split(split, plan.images.classes)
    untested = np.flatnonzero((split.images > 0) & (split.held_out.images == 0)).tolist()
    if site.held_out and untested:
        names = listed(plan.images.classes[label] for label in untested)
        say(f"It holds out no image of {names}, so its own figures cannot show what is missed.")


def show_pooled(split: Split, sites: int, spec: ImageSpec) -> None:
    say(f"The {sites:,} sites together: {counted(int(split.images[-1]), 'image')}", "bold")
    _show_classes(split.images, spec)
    _show_split(split, spec.classes)


def _show_classes(images: Indices, spec: ImageSpec) -> None:
    held = {name: count for name, count in zip(spec.classes, images[:-1], strict=True) if count}
    for name, count in list(held.items())[:_MOST_CLASS_ROWS]:
        say(f"{count:>9,}  {name}")
    if len(held) > _MOST_CLASS_ROWS:
        say(f"and {counted(len(held) - _MOST_CLASS_ROWS, 'more class', 'more classes')}")
    if missing := [name for name in spec.classes if name not in held]:
        say(f"It has no images of {listed(missing, most=20)}, which is allowed.")
    if (rare := rare_class(images, spec)) is not None:
        rarest, commonest = (
            f"{spec.classes[label]} is in {100 * images[label] / images[-1]:.3g}%"
            for label in (rare, int(images[:-1].argmax()))
        )
        other = f", and {commonest}" if commonest != rarest else ""
        say(f"The classes are imbalanced: {rarest} of the images{other}.")


def _show_groups(site: Site) -> None:
    parts = [part.groups for part in (site.images, site.held_out) if part]
    if not (sizes := [part.unique(return_counts=True)[1] for part in parts if part is not None]):
        say(
            "It has no groups, so each image counts as a patient of its own. If some belong "
            "together, give a table with a `patient_id` column, or an .npz file with `groups`."
        )
        return
    joined = torch.cat(sizes)
    say(
        f"It has {counted(len(joined), 'group')}, such as patients, and the largest has "
        f"{counted(int(joined.max()), 'image')}."
    )


def _show_split(split: Split, classes: Sequence[str]) -> None:
    if not (split.held_out.images[-1] or split.shared.images[-1]):
        return
    headings = "Training", "Held out", "Sample batch", "Audition"
    parts = dict(zip(headings, vars(split).values(), strict=True))
    has_groups = any(part.groups[-1] < part.images[-1] for part in parts.values())

    def cell(part: Counts, label: int) -> str | None:
        groups = f" ({part.groups[label]:,})" if has_groups else ""
        return f"{part.images[label]:,}{groups}" if part.images[-1] else None

    present = np.flatnonzero(split.images[:-1]).tolist()
    shown = sorted(sorted(present, key=split.images.__getitem__)[:_MOST_SPLIT_ROWS])
    rows = [*((classes[label], label) for label in shown), ("All images", -1)]
    print_table(
        (
            {"Class": name, **{heading: cell(part, label) for heading, part in parts.items()}}
            for name, label in rows
        ),
        {"Class"},
    )
    if len(shown) < len(present):
        say(f"These are the {len(shown)} rarest of {len(present):,} classes.")
    if has_groups:
        say("Each figure counts images, with their groups in brackets.")
