"""The figures of a round that are drawn as curves, wherever they are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fedgant.common.documents.status import RoundStatus

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


@dataclass(frozen=True)
class Curve:
    field: str
    """Of RoundStatus."""
    label: str

    def points(self, rounds: Sequence[RoundStatus]) -> list[tuple[int, float]]:
        values = ((round_.round, getattr(round_, self.field)) for round_ in rounds)
        return [(number, y) for number, y in values if y is not None and math.isfinite(y)]


@dataclass(frozen=True)
class Measure:
    name: str
    is_fraction: bool
    on_test_data: Curve
    on_own_data: Curve
    """What the clients report. It is the only one in a run with no test set."""

    @property
    def curves(self) -> tuple[Curve, Curve]:
        return self.on_test_data, self.on_own_data

    def format(self, value: float) -> str:
        return f"{value:.1%}" if self.is_fraction else f"{value:.3f}"


ACCURACY = Measure(
    "Accuracy",
    is_fraction=True,
    on_test_data=Curve("accuracy", "On real test images"),
    on_own_data=Curve("client_accuracy", "On the clients' images, before the round"),
)
LOSS = Measure(
    "Loss",
    is_fraction=False,
    on_test_data=Curve("loss", "On real test images"),
    on_own_data=Curve("train_loss", "On the clients' images, in training"),
)
MEASURES = (ACCURACY, LOSS)
