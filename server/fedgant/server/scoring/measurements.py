"""What running the models yields: logits and findings, from which the scores are arithmetic."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pydantic import BaseModel
from torch import Tensor

from fedgant.common.learning_task import SINGLE_LABEL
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
    """Every model's logits on the generated test set, and that set's labels."""

    asked: Tensor
    """The class that the generator was asked for, which `share` takes as an image's label."""
    joint: Tensor
    """The joint model's logits."""
    clients: Mapping[str, ClientLogits]
    test_labels: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        """The paper's labels, which `gant` takes: the joint model's top class."""
        return SINGLE_LABEL.labels(self.joint)

    def sizes(self, labels: Tensor) -> list[int]:
        return torch.bincount(labels, minlength=self.joint.shape[1]).tolist()


class BatchCheck(BaseModel):
    """How well a client's samples match what it trained on.

    Both figures are accuracies, as a part of the way from guessing to always being right.
    """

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


class SharedCounts(BaseModel):
    """What each class of the test set is made from, over all sample batches."""

    images: tuple[int, ...]
    groups: tuple[int, ...]
    """An image with no group counts as one."""


class Findings(BaseModel):
    """Figures for the warnings. An export lacks the images behind them, and takes them on trust."""

    joint_accuracy: float
    """Class-balanced, on the shared samples or the summaries' mean images."""
    head_start: float | None = None
    """The mean probability that the initial model gives a test image's class. Null in old runs."""
    near_copies: int | None = None
    """Null where no sample was shared."""
    batches: dict[str, BatchCheck] = {}
    shared: SharedCounts | None = None
    """Null before method 6."""


@dataclass(frozen=True)
class Evaluation:
    """All that `evaluate` gives. The generator and its images are for the coordinator alone."""

    logits: Logits
    findings: Findings
    generator: Tensors
    images: Tensor
