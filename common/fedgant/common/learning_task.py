"""The learning task: what a model's logits mean, and which loss it trains by."""

import math
from typing import Protocol

from torch import Tensor
from torch.nn import functional


class LearningTask(Protocol):
    """Logits have a row for each image, and a column for each class."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean over the images."""

    def loss_of_guessing(self, classes: int) -> float:
        """The loss of a model that has learned nothing."""

    def probabilities(self, logits: Tensor) -> Tensor: ...

    def labels(self, logits: Tensor) -> Tensor:
        """The model's answer for each image, from its logits or its probabilities."""

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each image, whether the model's answer is its label."""


class SingleLabel:
    """Each image belongs to exactly one class."""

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
"""Code that runs a model takes `Classifier.task`. Scoring names this, as its formulas need it."""
