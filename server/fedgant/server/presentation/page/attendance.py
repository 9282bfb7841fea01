"""Who took part in each round, as one strip of marks for each client."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedgant.common.status import RoundStatus

_MOST_COLUMNS = 100
_MOST_LABELS = 10

MARKS = {
    "idle": "M{}.1 4.5h.8v1h-.8z",
    "reported": "M{}.1 0h.8v10h-.8z",
    "missed": "M{}.1 6h.8v4h-.8z",
    "rejected": "M{}.1 0h.8l-.4 10z",
}
"""SVG paths in a cell of 1 by 10, so that they differ without colour. The gravest is last."""


@dataclass(frozen=True)
class Strip:
    name: str
    paths: dict[str, str]
    picked: int
    reported: int


@dataclass(frozen=True)
class AttendanceChart:
    strips: list[Strip]
    columns: int
    rounds_per_column: int
    labels: dict[int, int]
    """The first round of some of the columns."""


def attendance(rounds: Sequence[RoundStatus], names: Sequence[str]) -> AttendanceChart:
    """In a long run, a mark stands for several rounds and shows the gravest outcome among them."""
    span = max(1, -(-len(rounds) // _MOST_COLUMNS))
    outcomes = [_outcomes(round_, set(names)) for round_ in rounds]
    starts = range(0, len(rounds), span)

    def strip(name: str) -> Strip:
        own = [in_round.get(name, "idle") for in_round in outcomes]
        paths = defaultdict[str, str](str)
        for column, start in enumerate(starts):
            gravest = max(own[start : start + span], key=list(MARKS).index)
            paths[gravest] += MARKS[gravest].format(column)
        counts = Counter(own)
        return Strip(name, dict(paths), len(own) - counts["idle"], counts["reported"])

    labelled = range(0, len(starts), max(1, -(-len(starts) // _MOST_LABELS)))
    labels = {column: rounds[starts[column]].round for column in labelled}
    return AttendanceChart([strip(name) for name in names], len(starts), span, labels)


def _outcomes(round_: RoundStatus, names: set[str]) -> dict[str, str]:
    return (
        dict.fromkeys(names.intersection(round_.picked), "missed")
        | {rejection.name: "rejected" for rejection in round_.rejected}
        | dict.fromkeys(names.intersection(round_.reported), "reported")
    )
