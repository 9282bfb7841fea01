"""Writes three small image folders under sites/, from the demo data, to try `join --data` with."""

from pathlib import Path

import numpy as np
from PIL import Image

from fedgant.common.data.builtin import open_builtin

LABELS = {"trouser": 1, "coat": 4, "sneaker": 7, "bag": 8}
IMAGES_PER_CLASS = {
    "north": {"trouser": 120, "coat": 120, "sneaker": 120, "bag": 120},
    "south": {"trouser": 60, "coat": 60, "sneaker": 60},
    "east": {"sneaker": 30, "bag": 30},
    "test": {"trouser": 80, "coat": 80, "sneaker": 80, "bag": 80},
}

source, _ = open_builtin("demo", "train", None, print)
unused = {name: iter(np.flatnonzero(source.labels == label)) for name, label in LABELS.items()}
for site, counts in IMAGES_PER_CLASS.items():
    for name, count in counts.items():
        folder = Path("sites", site, name)
        folder.mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(source.read(np.fromiter(unused[name], int, count))):
            Image.fromarray(pixels[0]).save(folder / f"{number}.png")
    print(f"sites/{site}: {sum(counts.values())} images of {', '.join(counts)}")
