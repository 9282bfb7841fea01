"""Sites as clinics have them: a rare class, and several images of each patient."""

from pathlib import Path

import numpy as np
from PIL import Image

from support.datasets import pictures

CLINIC = {"data.classes": ["bag", "trouser"], "data.shape": [1, 28, 28]}


def clinic_arrays(common=24, rare=4, views=3, skip=0):
    """`common` and `rare` count patients. Their ids start with `secret`, and differ by `skip`."""
    counts = {"bag": common * views, "trouser": rare * views}
    x = np.concatenate([pictures(name, count, skip) for name, count in counts.items()])
    y = np.repeat(list(counts), list(counts.values()))
    return {"x": x, "y": y, "groups": [f"secret-{skip}-{n // views}" for n in range(len(y))]}


def write_clinic(path, **options):
    np.savez(path, **clinic_arrays(**options))
    return Path(path)


def write_clinic_table(path, marks=("train",), **options):
    """The patients take the marks of the `split` column in turn."""
    arrays, lines = clinic_arrays(**options), ["path,label,patient_id,split"]
    (folder := Path(path).with_suffix("")).mkdir()
    for row, (pixels, label, patient) in enumerate(zip(*arrays.values(), strict=True)):
        Image.fromarray(pixels).save(folder / f"{row}.png")
        mark = marks[int(patient.rpartition("-")[2]) % len(marks)]
        lines.append(f"{folder.name}/{row}.png,{label},{patient},{mark}")
    Path(path).write_text("\n".join(lines))
    return Path(path)
