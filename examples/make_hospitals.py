"""Writes a stand-in for four hospitals' images under hospitals/, from the demo data.

A garment stands for a patient, who is pictured two or three times. One patient in twenty has the
disease, which takes three forms: a dress, a sandal or a bag. The hospitals draw their patients from
the same population, and differ only in their size and in how their pictures look.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from fedgant.common.data.builtin import open_builtin

DRESS, SANDAL, BAG = 3, 5, 8
ONE_IN = 20
SIDE = 40
# The number of patients, and then the scanner's gamma, blur and noise.
HOSPITALS = {
    "north": (600, 1.0, 0.0, 3),
    "south": (400, 1.6, 0.0, 3),
    "east": (300, 1.0, 0.7, 3),
    "west": (200, 0.7, 0.0, 8),
}


def picture(garment, gamma, blur, noise, random):
    """One view of a patient, who never lies quite the same way twice."""
    image = Image.fromarray(garment).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    shift = tuple(random.integers(-2, 3, 2))
    image = image.rotate(random.uniform(-8, 8), Image.Resampling.BILINEAR, translate=shift)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(blur))) / 255
    pixels = 255 * pixels**gamma + random.normal(0, noise, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_hospitals(parent, seed):
    random = np.random.default_rng(seed)
    source, _ = open_builtin("demo", "train", None)
    garments = source.read(np.arange(len(source.labels)))[:, 0]
    is_ill = np.isin(source.labels, [DRESS, SANDAL, BAG])
    unused = {
        "healthy": iter(random.permutation(garments[~is_ill])),
        "disease": iter(random.permutation(garments[is_ill])),
    }
    for name, (patients, *scanner) in HOSPITALS.items():
        (parent / name).mkdir(parents=True, exist_ok=True)
        rows = []
        for number in range(1, patients + 1):
            label = "healthy" if number % ONE_IN else "disease"
            garment, patient = next(unused[label]), f"{name}-{number:03}"
            for view in range(random.integers(2, 4)):
                path = f"{name}/{patient}-{view}.png"
                picture(garment, *scanner, random).save(parent / path)
                rows.append([path, label, patient])
        with (table := parent / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["path", "label", "patient"], *rows])
        ill = patients // ONE_IN
        print(f"{table}: {len(rows):,} images of {patients} patients, {ill} with the disease")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    write_hospitals(Path("hospitals"), parser.parse_args().seed)
