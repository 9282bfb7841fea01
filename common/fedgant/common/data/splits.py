"""Which part of a data set is for training, going by the words that people name the parts with."""

import re
from collections.abc import Collection, Sequence
from typing import Literal

from fedgant.common import logs
from fedgant.common.data.images import Split
from fedgant.common.errors import InputError
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

Part = Literal["train", "validation", "test", "unused"]

_PARTS: dict[str, Part] = {
    **dict.fromkeys(("train", "training", "trainval", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "valset", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "testset", "holdout", "heldout"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "test"),
    **dict.fromkeys(("unlabeled", "unlabelled", "exclude", "excluded", "unused"), "unused"),
}


def words(name: str) -> list[str]:
    """The words of a name such as `PublicTest` or `train_images2`, in lower case."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def part_named(name: str) -> Part | None:
    """The part that a name stands for, if one of its words does and none contradicts it."""
    spelt = words(name)
    found = {_PARTS[word] for word in spelt if word in _PARTS}
    if found == {"train", "validation"}:
        return "train"
    if len(found) > 1 or not {"no", "non", "not"}.isdisjoint(spelt):
        return None
    return found.pop() if found else _PARTS.get("".join(spelt))


def other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if word not in _PARTS)


def part_to_use(present: Collection[Part | None], split: Split) -> Part:
    """The test part and the validation part stand in for each other, if the data has only one."""
    held_out: list[Part] = [] if split == "train" else [split, "test", "validation"]
    return next((part for part in held_out if part in present), "train")


def rows_to_use(marks: Sequence[str], split: Split, where: str) -> list[int]:
    """Chooses among images by their marks, such as a `split` column's, and logs what is left."""
    parts = {mark: part_named(mark) for mark in set(marks)}
    if unknown := sorted(repr(mark[:40]) for mark, part in parts.items() if not part):
        raise InputError(
            f"The `split` of {where} has {listed(unknown)}, so it is unclear which images are for "
            "training. Mark each as train, val or test, or give `split` another name."
        )
    wanted = part_to_use(parts.values(), split)
    rows = [row for row, mark in enumerate(marks) if parts[mark] == wanted]
    others = listed(sorted(repr(mark) for mark, part in parts.items() if part != wanted))
    if not rows:
        raise InputError(
            f"The `split` of {where} marks no image as train, only as {others}. Mark those that "
            "may be used, or give `split` another name."
        )
    if left := len(marks) - len(rows):
        _logger.info(f"Left out of {where}, as marked {others}: {counted(left, 'image')}.")
    if split == "test" and wanted == "train":
        warn_of_training_images(where)
    return rows


def warn_of_training_images(where: str) -> None:
    _logger.warning(
        f"Warning: the test images, {where}, are marked for training. If a client trains on "
        "them, the accuracy will be too high."
    )
