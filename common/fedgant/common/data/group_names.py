"""The column, array or key that says which images belong together, as those of one patient do.

No message here shows a group's name, since that may identify a patient.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedgant.common import logs
from fedgant.common.data.images import Indices, group_numbers
from fedgant.common.data.splits import Part, part_named
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

# A `group` beside a patient's id is usually an arm of a study, such as the controls.
_HEADINGS = [
    f"{word}{ending}"
    for word in ("patient", "subject", "group")
    for ending in ("id", "ids", "number", "no", "", "s")
]
_BLANKS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "none", "unknown", "-", "?"}
_ROUNDED = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
"""How a spreadsheet saves a long number."""


def group_headings(headings: Iterable[str]) -> list[str]:
    """Those of the headings that stand for groups, with the likeliest first."""
    spelt = {heading: re.sub(r"[\W_]", "", heading.lower()) for heading in headings}
    known = [heading for heading, letters in spelt.items() if letters in _HEADINGS]
    return sorted(known, key=lambda heading: _HEADINGS.index(spelt[heading]))


def is_rounded(name: str) -> bool:
    return bool(_ROUNDED.fullmatch(name))


def groups_from(columns: Mapping[str, Iterable[object]], where: str) -> Indices | None:
    """Numbers the groups by the first of these columns that names any."""
    names = {heading: [*map(_name, values)] for heading, values in columns.items()}
    numbered = {heading: group_numbers(texts) for heading, texts in names.items()}
    if not (filled := {heading: found for heading, found in numbered.items() if found is not None}):
        return None
    heading, groups = next(iter(filled.items()))
    if others := [f"`{name}`" for name, other in filled.items() if not _agree(groups, other)]:
        _logger.warning(
            f"Warning: in {where}, `{heading}` is taken to say which images belong together, and "
            f"not {listed(others)}. If that is wrong, give `{heading}` another name."
        )
    if blank := int((groups < 0).sum()):
        _logger.warning(
            f"Warning: in {where}, `{heading}` is blank for {counted(blank, 'image')}. Each "
            "counts as a group of its own, so fill it in if any of them belong together."
        )
    if rounded := sum(map(is_rounded, names[heading])):
        _logger.warning(
            f"Warning: in {where}, a spreadsheet has rounded the `{heading}` of "
            f"{counted(rounded, 'image')}, as in 1.23457E+11, so different groups count as one. "
            "Export it again, with that column as text."
        )
    return groups


def warn_of_separated_groups(groups: Indices | None, marks: Sequence[str], where: str) -> None:
    """Warns if the data's own split, which `marks` gives, has a group on both sides."""
    if groups is None:
        return
    parts: dict[str, Part | None] = {mark: part_named(mark) for mark in set(marks)}
    is_trained = np.array([parts[mark] == "train" for mark in marks])
    is_held_out = np.array([parts[mark] in ("validation", "test") for mark in marks])
    if shared := Counter(groups[is_held_out & np.isin(groups, groups[is_trained])].tolist()):
        _logger.warning(
            f"Warning: the split of {where} puts {counted(len(shared), 'group')} on both sides, "
            f"with {counted(shared.total(), 'image')} for validation or testing. A model that has "
            "trained on a patient's other images tests too well. Give all the images of a group "
            "the same split."
        )


def _name(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    # A column of whole numbers becomes one of floats as soon as it has a blank.
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = str(value).strip()
    return "" if text.lower() in _BLANKS else text


def _agree(first: Indices, second: Indices) -> bool:
    pairs = np.unique(np.stack([first, second]), axis=1).shape[1]
    return pairs == len(np.unique(first)) == len(np.unique(second))
