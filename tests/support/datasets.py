"""Real images from the demo data, written out in the forms that users bring."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

from fedgant.common.data.builtin import open_builtin

LABELS = {"bag": 8, "sneaker": 7, "trouser": 1}


@functools.cache
def _demo():
    return open_builtin("demo", "train", None)[0]


def pictures(name, count, skip=0):
    """count x 28 x 28, uint8."""
    source = _demo()
    # Unlike a slice, `take` fails past the end of the demo data.
    chosen = np.flatnonzero(source.labels == LABELS[name]).take(range(skip, skip + count))
    return source.read(chosen)[:, 0]


def write_folder(path, skip=0, **counts):
    for name, count in counts.items():
        Path(path, name).mkdir(parents=True)
        for number, pixels in enumerate(pictures(name, count, skip)):
            Image.fromarray(pixels).save(Path(path, name, f"{number:03}.png"))
    return Path(path)


def write_npz(path, skip=0, **counts):
    x = np.concatenate([pictures(name, count, skip) for name, count in counts.items()])
    y = np.repeat([list(LABELS).index(name) for name in counts], list(counts.values()))
    np.savez(path, x=x, y=y)
    return Path(path)


GARMENTS = tuple(LABELS)


def garments(count):
    """Multi-label pictures, with each of GARMENTS in a corner of its own or absent, and labels."""
    y = np.random.default_rng(0).integers(0, 2, (count, len(GARMENTS)), np.uint8)
    x = np.zeros((count, 28, 28), np.uint8)
    for index, name in enumerate(GARMENTS):
        top, left = 14 * (index // 2), 14 * (index % 2)
        small = np.resize(pictures(name, 20), (count, 28, 28))[:, ::2, ::2]
        x[:, top : top + 14, left : left + 14] = small * y[:, index, None, None]
    return x, y
