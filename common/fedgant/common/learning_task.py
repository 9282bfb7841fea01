"""The learning task: what a model's logits mean, and which loss it trains by."""

import math
from typing import Protocol

from torch import Tensor
from torch.nn import functional


class LearningTask(Protocol):
    """A kind of classification: its loss, and how to read logits, which are images x classes."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean loss over the images."""

    def loss_of_guessing(self, classes: int) -> float:
        """The loss of a model that has learned nothing."""

    def probabilities(self, logits: Tensor) -> Tensor: ...

    def labels(self, logits: Tensor) -> Tensor:
        """The model's answer for each image, from its logits or its probabilities."""

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each image, whether the model's answer is its label."""


class SingleLabel:
    """The learning task in which each image belongs to exactly one class."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits, labels)

    def loss_of_guessing(self, classes: int) -> float:
        return math.log(classes)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def labels(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.labels(logits) == labels


SINGLE_LABEL = SingleLabel()
"""The task that scoring's formulas assume. Code that runs a model uses `Classifier.task`."""
