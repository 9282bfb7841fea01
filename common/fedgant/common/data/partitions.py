"""Splitting one data set among the clients.

The coordinator and each client work the split out separately, so the draws come from NumPy's
RandomState, whose streams do not change between versions.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import RandomState
from numpy.typing import ArrayLike, NDArray

from fedgant.common.config import data as config
from fedgant.common.data import cache
from fedgant.common.data.groups import Mask
from fedgant.common.data.holdout import hold_out
from fedgant.common.data.images import CHUNK, Images, Indices, Source
from fedgant.common.errors import InputError
from fedgant.common.names import shard_name
from fedgant.common.plan import MIN_SAMPLES, Sharding
from fedgant.common.seeds import derive_seed
from fedgant.common.text import counted

_DIRICHLET_DRAWS = 100


def draw_pool(
    source: Source, data_name: str, limit: int | None, seed: int, whole_groups: bool = False
) -> Source:
    """Selects the images that are to be split, up to `limit`.

    Users' data is often sorted by class, so it is shuffled first. With `whole_groups`, each
    group's images follow one another.
    """
    groups = _numbered(source, whole_groups)
    sizes = np.bincount(groups)
    order = np.arange(len(sizes))
    if data_name == "custom":
        RandomState(derive_seed(seed, "pool")).shuffle(order)
    if whole_groups and limit:
        order = _within(limit, order, sizes)
    return source.select(_rows_of([order], groups)[0][:limit])


def split(pool: Source, sharding: Sharding, classes: int, seed: int) -> list[Indices]:
    """Each shard's rows. A group goes to one shard, and counts as being of its rarest class."""
    random = RandomState(derive_seed(seed, "partition"))
    groups, count = _numbered(pool, sharding.whole_groups), sharding.shards
    sizes, is_multi_label = np.bincount(groups), pool.labels.ndim == 2
    match sharding.partition:
        case config.Iid(shuffle=False):
            shards = _cut(np.arange(len(sizes)), np.ones(count), sizes)
        case config.Iid() | config.LabelNoise() | config.FeatureNoise():
            shards = _cut(random.permutation(len(sizes)), np.ones(count), sizes)
        case config.Volume(spread=spread):
            shards = _cut(random.permutation(len(sizes)), np.geomspace(spread, 1, count), sizes)
        case config.Classes() if is_multi_label:
            raise InputError(
                "The classes partition needs one label an image, and this data is multi-label. "
                "For an uneven mix of classes, set data.partition to dirichlet."
            )
        case config.Classes() as partition:
            labels, holds = _rarest(pool.labels, groups), _class_holders(partition, count, classes)
            shards = _cut_each_class(labels, holds, sizes, random)
        case config.Dirichlet(alpha=alpha) | config.CappedDirichlet(alpha=alpha):
            labels = _rarest(pool.labels, groups)
            for _ in range(_DIRICHLET_DRAWS):
                weights = random.dirichlet(np.full(count, alpha), classes + is_multi_label)
                # A tiny alpha can round all of a class's draws to 0. One shard then gets it.
                for label in np.flatnonzero(~np.isfinite(weights).all(1)):
                    weights[label] = np.arange(count) == random.randint(count)
                if isinstance(sharding.partition, config.CappedDirichlet):
                    _cap(weights, np.bincount(labels, sizes, len(weights)))
                shards = _cut_each_class(labels, weights, sizes, random)
                if min(sizes[shard].sum() for shard in shards) >= MIN_SAMPLES:
                    break
    shards = _rows_of(shards, groups)
    if (smallest := min(map(len, shards))) < MIN_SAMPLES:
        whole = f", in {counted(len(sizes), 'whole group')}," if sharding.whole_groups else ""
        raise InputError(
            f"The {sharding.partition.name} partition of {counted(len(pool), 'image')}{whole} "
            f"among {counted(count, 'client')} leaves a shard of {smallest}, and each needs at "
            f"least {MIN_SAMPLES}. Use fewer clients, more images or a milder data.partition."
        )
    return shards


def load_shard(
    pool: Source,
    sharding: Sharding,
    shard: int,
    classes: int,
    seed: int,
    holdout: float = 0,
    rows: Indices | None = None,
) -> tuple[Images, Images | None]:
    """A shard's training images and its held-out ones. A partition's noise is on both.

    `rows` are the shard's, from a caller that has split the pool already.
    """
    rows = split(pool, sharding, classes, seed)[shard] if rows is None else rows
    clean = pool.select(rows).load()
    images = _with_noise(clean, sharding, shard, classes, seed)
    if not holdout:
        return images, None
    is_held = held_of_shard(clean, shard, holdout, seed)
    return images.part(~is_held), images.part(is_held)


def held_of_shard(images: Images, shard: int, holdout: float, seed: int) -> Mask:
    if not holdout:
        return np.zeros(len(images), bool)
    return hold_out(images, holdout, seed, f"the shard of {shard_name(shard)}", by_row=True)


def _with_noise(images: Images, sharding: Sharding, shard: int, classes: int, seed: int) -> Images:
    generator = torch.Generator().manual_seed(derive_seed(seed, "noise", shard))
    severity = shard / max(sharding.shards - 1, 1)
    match sharding.partition:
        case config.LabelNoise(noise=noise):
            return _mislabel(images, severity * noise, classes, generator)
        case config.FeatureNoise(noise=noise):
            return _add_pixel_noise(images, severity * noise, generator)
    return images


def _numbered(source: Source, whole_groups: bool) -> Indices:
    """Numbers the groups in the order of their first images. Without any, each image is one."""
    if not whole_groups or source.groups is None:
        return np.arange(len(source))
    _, first, groups = np.unique(source.groups, return_index=True, return_inverse=True)
    return first.argsort().argsort()[groups]


def _within(limit: int, order: Indices, sizes: Indices) -> Indices:
    kept, room = [], limit
    for group in order:
        if sizes[group] <= room:
            kept.append(group)
            room -= sizes[group]
    if not kept:
        raise InputError(
            f"data.limit is {limit:,}, and keeps groups whole, but the smallest has "
            f"{sizes.min():,} images. Raise it."
        )
    return np.array(kept)


def _rows_of(parts: Sequence[Indices], groups: Indices) -> list[Indices]:
    """For each part, the rows of its groups, in its order."""
    sizes, by_group = np.bincount(groups), groups.argsort(kind="stable")
    if len(sizes) == len(groups):
        return list(parts)
    ends = np.cumsum(sizes)
    return [
        by_group[
            np.repeat(ends[part] - np.cumsum(sizes[part]), sizes[part])
            + np.arange(sizes[part].sum())
        ]
        for part in parts
    ]


def _rarest(labels: Indices, groups: Indices) -> Indices:
    """Each group's rarest class. Multi-label images with none have one more class, the last."""
    if labels.ndim == 2:
        order = np.r_[labels.sum(0).argsort(kind="stable"), labels.shape[1]]
        ranks = np.c_[labels, np.ones(len(labels), np.int64)][:, order].argmax(1)
    else:
        order = np.bincount(labels).argsort(kind="stable")
        ranks = order.argsort()[labels]
    lowest = np.full(groups.max() + 1, len(order))
    np.minimum.at(lowest, groups, ranks)
    return np.take(order, lowest)


def _cut(groups: Indices, weights: ArrayLike, sizes: Indices) -> list[Indices]:
    """Cuts a row of groups where their images come nearest to these proportions."""
    ends, own = np.cumsum(weights), sizes[groups]
    places = np.rint(ends[:-1] / ends[-1] * own.sum())
    return np.split(groups, np.searchsorted(np.cumsum(own) - own / 2, places))


def _cut_each_class(
    labels: Indices, weights: ArrayLike, sizes: Indices, random: RandomState
) -> list[Indices]:
    """Splits each class's groups among the shards, by weights that are classes x shards."""
    rows = np.asarray(weights)
    owner = np.full(len(labels), -1)
    for label in np.flatnonzero(rows.any(axis=1)):
        members = random.permutation(np.flatnonzero(labels == label))
        for shard, part in enumerate(_cut(members, rows[label], sizes)):
            owner[part] = shard
    return [np.flatnonzero(owner == shard) for shard in range(rows.shape[1])]


def _cap(weights: NDArray[np.float64], images_by_class: ArrayLike) -> None:
    """Class by class, zeroes the weights of the shards that hold an equal part of all images."""
    counts, held = np.asarray(images_by_class), np.zeros(weights.shape[1])
    for row, count in zip(weights, counts, strict=True):
        is_full = held >= counts.sum() / len(held)
        # With a tiny alpha, only full shards may have any weight.
        if row[~is_full].any():
            row[is_full] = 0
        held += count * (row / row.sum())


def _class_holders(partition: config.Classes, shards: int, classes: int) -> ArrayLike:
    most = partition.most or classes
    if not partition.fewest <= most <= classes:
        raise InputError(
            f"data.partition needs fewest ({partition.fewest}) <= most ({most}) <= the number of "
            f"classes ({classes})."
        )
    holds = np.zeros((classes, shards))
    start = 0
    # Each shard starts where the last one stopped, so that all classes have about as many holders.
    for shard, count in enumerate(np.rint(np.linspace(most, partition.fewest, shards)).astype(int)):
        holds[np.arange(start, start + count) % classes, shard] = 1
        start += count
    return holds


def _mislabel(images: Images, part: float, classes: int, generator: torch.Generator) -> Images:
    wrong = torch.randperm(len(images), generator=generator)[: round(part * len(images))]
    y = images.y.clone()
    if y.ndim == 2:
        y[wrong, torch.randint(classes, wrong.shape, generator=generator)] ^= 1
    else:
        shifts = torch.randint(1, classes, wrong.shape, generator=generator)
        y[wrong] = (y[wrong] + shifts) % classes
    return replace(images, y=y)


def _add_pixel_noise(images: Images, deviation: float, generator: torch.Generator) -> Images:
    def noisy(x: torch.Tensor) -> bytes:
        # torch draws 16 numbers at a time, so chunks of 16n images get the noise of one draw.
        noise = torch.randn(x.shape, generator=generator).mul_(deviation * 255 / 2)
        return noise.add_(x).round_().clamp_(0, 255).to(torch.uint8).numpy().tobytes()

    pixels = cache.gathered(map(noisy, images.x.split(CHUNK)))
    return replace(
        Images.of(pixels.reshape(images.x.shape), images.y.numpy()), groups=images.groups
    )
