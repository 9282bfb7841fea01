"""Splitting one data set among the clients.

The coordinator and each client work the split out separately, so the draws come from NumPy's
RandomState, whose streams do not change between versions.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import RandomState
from numpy.typing import ArrayLike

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


def draw_pool(source: Source, data_name: str, limit: int | None, seed: int) -> Source:
    """Selects the images that are to be split, up to `limit`.

    Users' data is often sorted by class, so it is shuffled first.
    """
    order = np.arange(len(source))
    if data_name == "custom":
        RandomState(derive_seed(seed, "pool")).shuffle(order)
    return source.select(order[:limit])


def split(labels: Indices, sharding: Sharding, classes: int, seed: int) -> list[Indices]:
    random = RandomState(derive_seed(seed, "partition"))
    count = sharding.shards
    match sharding.partition:
        case config.Iid(shuffle=False):
            shards = _cut(np.arange(len(labels)), np.ones(count))
        case config.Iid() | config.LabelNoise() | config.FeatureNoise():
            shards = _cut(random.permutation(len(labels)), np.ones(count))
        case config.Volume(spread=spread):
            shards = _cut(random.permutation(len(labels)), np.geomspace(spread, 1, count))
        case config.Classes() as partition:
            shards = _cut_each_class(labels, _class_holders(partition, count, classes), random)
        case config.Dirichlet(alpha=alpha):
            for _ in range(_DIRICHLET_DRAWS):
                weights = random.dirichlet(np.full(count, alpha), classes)
                shards = _cut_each_class(labels, np.nan_to_num(weights), random)
                if min(map(len, shards)) >= MIN_SAMPLES:
                    break
    if (smallest := min(map(len, shards))) < MIN_SAMPLES:
        raise InputError(
            f"The {sharding.partition.name} partition of {counted(len(labels), 'image')} among "
            f"{counted(count, 'client')} leaves a shard of {smallest}, and each needs at least "
            f"{MIN_SAMPLES}. Use fewer clients, more images or a milder data.partition."
        )
    return shards


def load_shard(
    pool: Source, sharding: Sharding, shard: int, classes: int, seed: int, holdout: float = 0
) -> tuple[Images, Images | None]:
    """A shard's training images and its held-out ones. A partition's noise is on both."""
    clean = pool.select(split(pool.labels, sharding, classes, seed)[shard]).load()
    images = _with_noise(clean, sharding, shard, classes, seed)
    if not holdout:
        return images, None
    is_held = _held_of_shard(clean, shard, holdout, seed)
    return images.part(~is_held), images.part(is_held)


def training_sizes(parts: Sequence[Source], holdout: float, seed: int) -> tuple[int, ...]:
    """How many images each of these shards trains on."""
    if not holdout:
        return tuple(map(len, parts))
    return tuple(
        int((~_held_of_shard(part.load_quietly()[0], shard, holdout, seed)).sum())
        for shard, part in enumerate(parts)
    )


def _held_of_shard(images: Images, shard: int, holdout: float, seed: int) -> Mask:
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


def _cut(indices: Indices, weights: ArrayLike) -> list[Indices]:
    ends = np.cumsum(weights)
    return np.split(indices, np.rint(ends[:-1] / ends[-1] * len(indices)).astype(int))


def _cut_each_class(labels: Indices, weights: ArrayLike, random: RandomState) -> list[Indices]:
    """Splits each class among the shards, by weights that are classes x shards."""
    rows = np.asarray(weights)
    owner = np.full(len(labels), -1)
    for label in np.flatnonzero(rows.any(axis=1)):
        members = random.permutation(np.flatnonzero(labels == label))
        for shard, part in enumerate(_cut(members, rows[label])):
            owner[part] = shard
    return [np.flatnonzero(owner == shard) for shard in range(rows.shape[1])]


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
    y[wrong] = (y[wrong] + torch.randint(1, classes, wrong.shape, generator=generator)) % classes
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
