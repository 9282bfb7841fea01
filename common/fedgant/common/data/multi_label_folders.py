"""Class folders in a multi-label run, where an image lies in the folder of each of its classes."""

import hashlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedgant.common import logs
from fedgant.common.data.folders import open_folder
from fedgant.common.data.images import Source, Split
from fedgant.common.data.label_sets import LabelSets, means_no_class
from fedgant.common.data.labels import Labels, match_names
from fedgant.common.plan import ImageSpec
from fedgant.common.text import counted

_logger = logs.get_logger(__name__)


def open_multi_label_folder(folder: Path, spec: ImageSpec, split: Split) -> Source:
    empty = [entry.name for entry in folder.iterdir() if means_no_class(entry.name)]
    names = (*spec.classes, *sorted({*empty} - {*match_names(empty, spec.classes)}))
    source = open_folder(folder, spec.model_copy(update={"classes": names}), split)
    kept, owners = np.unique(_first_copies(list(source.files)), return_inverse=True)
    sets = LabelSets(len(kept), Labels([names[label] for label in source.labels]), owners)
    labels = sets.matrix(spec.classes, str(folder))
    _logger.info(
        f"{folder} has {counted(int((labels.sum(1) > 1).sum()), 'image')} with several classes. "
        "Such an image is the same file, under the same name, in each of their folders."
    )
    return replace(source.select(kept), labels=labels, files=[source.files[i] for i in kept])


def _first_copies(files: list[Path]) -> list[int]:
    """For each file, the first that has the same name and content."""
    counts, firsts = Counter(file.name for file in files), list(range(len(files)))
    seen: dict[tuple[str, bytes], int] = {}
    for place, file in enumerate(files):
        if counts[file.name] > 1 and file.is_file():
            # Decoding will name a file that fails here.
            with suppress(OSError), file.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").digest()
                firsts[place] = seen.setdefault((file.name, digest), place)
    return firsts
