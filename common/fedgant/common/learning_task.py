"""The learning task: what a model's logits mean, and which loss it trains by."""

import math
from typing import Protocol

from torch import Tensor
from torch.nn import functional


class LearningTask(Protocol):
    """A kind of classification: its loss, and how to read logits, which are images x classes."""

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """The mean loss over the images. `weights` has one for each class."""

    def loss_of_guessing(self, classes: int) -> float:
        """The loss of a model that has learned nothing."""

    def probabilities(self, logits: Tensor) -> Tensor: ...

    def labels(self, logits: Tensor) -> Tensor:
        """The model's answer for each image, in the form of the labels."""

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        """For each label, whether the model's answer agrees with it."""


class SingleLabel:
    """The learning task in which each image belongs to exactly one class."""

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            return functional.cross_entropy(logits, labels)
        # torch's mean divides by the batch's weights, which undoes them in a batch of one class.
        return functional.cross_entropy(logits, labels, weights, reduction="none").mean()

    def loss_of_guessing(self, classes: int) -> float:
        return math.log(classes)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def labels(self, logits: Tensor) -> Tensor:
        return logits.argmax(1)

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.labels(logits) == labels


class MultiLabel:
    """The learning task in which each class is a question of its own, answered yes or no."""

    def loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
        """A class's weight multiplies its term for the images that have that class."""
        targets = labels.to(logits.dtype)
        return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights)

    def loss_of_guessing(self, classes: int) -> float:
        return math.log(2)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def labels(self, logits: Tensor) -> Tensor:
        return (logits > 0).long()

    def is_right(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.labels(logits) == labels


SINGLE_LABEL = SingleLabel()
"""The task that scoring's formulas assume. Code that runs a model uses `Classifier.task`."""
TASKS: dict[str, LearningTask] = {"single-label": SINGLE_LABEL, "multi-label": MultiLabel()}
"""By `data.task`."""
