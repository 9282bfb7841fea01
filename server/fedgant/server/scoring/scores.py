"""The result of scoring. A client's fields appear under these names in report.json."""

from dataclasses import dataclass

from pydantic import BaseModel

from fedgant.common.data.images import Images
from fedgant.common.status import Contribution
from fedgant.common.tensors import Tensors


class ClientScore(BaseModel):
    name: str
    share: float | None = None
    share_interval: tuple[float, float] | None = None
    payout: str | None = None
    shapley: float | None = None
    rounds_picked: int
    rounds_credited: int | None = None
    gant: float | None = None
    gant_audition: float | None = None
    gant_last_round: float | None = None
    class_coverage: float | None = None
    class_fractions: list[float] | None = None
    class_accuracy_audition: list[float | None] | None = None
    class_accuracy_last_round: list[float | None] | None = None
    flags: tuple[str, ...] = ()

    def contribution(self) -> Contribution:
        return Contribution(**self.model_dump(include=set(Contribution.model_fields)))


@dataclass(frozen=True)
class Scores:
    clients: list[ClientScore]
    notes: tuple[str, ...]
    generator: Tensors | None = None
    test_set: Images | None = None
