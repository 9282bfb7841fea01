"""Two tasks of ten classes: objects with no fine detail, and fine detail with few objects."""

import os
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.scores.data_sets import ROOT_VARIABLE, open_data_set
from fedgant.common.data.images import Images

TASKS = ("tiles", "cifar10")
_TRAIN_PER_CLASS, _TEST_PER_CLASS = 140, 60
_TILE = 224
_PHOTOS = (
    "aitzgorri_by_Aitzol_Berasategi",
    "Bridge_by_Sander_Klootwijk",
    "Dragonfly_by_Bolly",
    "friends_by_Aitzol_Berasategi",
    "greentock_by_Peter_Nerlich",
    "life_by_Aitzol_Berasategi",
    "picosdeeuropa_by_Aitzol_Berasategi",
    "seeding_by_Clements_Engelhardt",
    "sunset_by_Aitzol_Berasategi",
    "Wine_by_Jakkub_Mede",
)
"""From Debian's lomiri-wallpapers-16.04."""


@cache
def open_task(name, side):
    """The training images and the test images."""
    random = np.random.RandomState(0)
    by_class = _tiles() if name == "tiles" else _cifar()
    splits = ([], [])
    for label, both in enumerate(by_class):
        for split, x, count in zip(splits, both, (_TRAIN_PER_CLASS, _TEST_PER_CLASS), strict=True):
            chosen = [_resized(x[index], side) for index in random.permutation(len(x))[:count]]
            split.append(Images(torch.stack(chosen), torch.full([len(chosen)], label)))
    return tuple(map(Images.join, splits))


def _tiles():
    """An image's class is the photo that it is cut from. Every third column is for testing."""
    for name in _PHOTOS:
        with Image.open(Path(os.getenv(ROOT_VARIABLE, ""), "wallpapers", f"{name}.jpg")) as file:
            photo = np.asarray(file.convert("RGB"))
        train, test = [], []
        for column in range(photo.shape[1] // _TILE):
            strip = photo[:, column * _TILE : (column + 1) * _TILE]
            tops = range(0, len(strip) - _TILE + 1, _TILE // 2)
            (test if column % 3 == 1 else train).extend(strip[top : top + _TILE] for top in tops)
        yield train, test


def _cifar():
    data_set = open_data_set("cifar10")
    for label in range(len(data_set.spec.classes)):
        first = np.flatnonzero(data_set.train.labels == label)[:_TRAIN_PER_CLASS]
        splits = data_set.train.select(first).load(), data_set.test.select(data_set.test.y == label)
        yield [split.x.permute(0, 2, 3, 1).numpy() for split in splits]


def _resized(pixels, side):
    resized = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(resized)).permute(2, 0, 1)
