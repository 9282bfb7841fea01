"""Writes three labs' image folders and a test folder under sites/, from the demo data."""

from pathlib import Path

import numpy as np
from PIL import Image

from fedgant.common.data.builtin import open_builtin

LABELS = {"pullover": 2, "dress": 3, "sandal": 5, "sneaker": 7, "bag": 8}
IMAGES_PER_CLASS = {
    "north": {"pullover": 150, "dress": 150, "sandal": 10, "sneaker": 100, "bag": 10},
    "south": {"pullover": 10, "sandal": 100, "sneaker": 20, "bag": 100},
    "east": {"dress": 30, "sneaker": 30},
    "test": dict.fromkeys(LABELS, 80),
}

source, _ = open_builtin("demo", "train", None)
unused = {name: iter(np.flatnonzero(source.labels == label)) for name, label in LABELS.items()}
for site, counts in IMAGES_PER_CLASS.items():
    for name, count in counts.items():
        folder = Path("sites", site, name)
        folder.mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(source.read(np.fromiter(unused[name], int, count))):
            Image.fromarray(pixels[0]).save(folder / f"{number}.png")
    print(f"sites/{site}: {sum(counts.values())} images of {', '.join(counts)}")
