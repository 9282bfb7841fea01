"""What running the models yields. The scores follow from the marks and findings by arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pydantic import BaseModel
from torch import Tensor

from fedgant.common.tensors.state_dicts import Tensors

_MIN_SKILL = 0.3
"""A client that cannot read the others' samples either is unusual, and not dishonest."""


@dataclass(frozen=True)
class ClientLogits:
    """One client's logits."""

    audition: Tensor
    last_round: Tensor | None = None
    on_test_data: Tensor | None = None
    """Of its audition model on the real test set, for the cross-check."""


@dataclass(frozen=True)
class Logits:
    asked: Tensor
    """The class that the generator was asked for, which `share` takes as an image's label."""
    joint: Tensor
    """The joint model's logits."""
    answers: Mapping[str, ClientLogits]
    test_labels: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        """The paper's labels, which `gant` takes: the joint model's top class."""
        return self.joint.argmax(1)

    def sizes(self, labels: Tensor) -> list[int]:
        return torch.bincount(labels, minlength=self.joint.shape[1]).tolist()


class BatchCheck(BaseModel):
    """Both figures are accuracies, as a part of the way from guessing to always being right."""

    read_by_others: float
    """Of other clients' audition models on this client's samples."""
    reads_others: float
    """Of its audition model on theirs."""

    @property
    def credibility(self) -> float:
        """What its samples weigh in the test set. It is never 0, since a class may need them."""
        if self.reads_others < _MIN_SKILL:
            return 1
        return min(max(3 * self.read_by_others / self.reads_others, 0.1), 1) ** 3


class Findings(BaseModel):
    """Measured on evidence that an export leaves out, so taken on trust there."""

    joint_accuracy: float
    """Class-balanced, on the shared samples or the summaries' mean images."""
    head_start: float | None = None
    """The mean probability that the initial model gives a test image's class. Null in old runs."""
    near_copies: int | None = None
    """Null where no sample was shared."""
    batches: dict[str, BatchCheck] = {}

    @property
    def is_private(self) -> bool:
        return self.near_copies is None


@dataclass(frozen=True)
class Examination:
    marks: Logits
    findings: Findings
    generator: Tensors
    images: Tensor
