"""The clients' samples, each with its weight. The generator's drafts are made from them."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class SharedSamples(ABC):
    STEERING = 0.1
    """Any harder, and a weak joint model draws its largest client's quirks into the test set."""
    ANCHOR = 12.0
    """The cost of moving a class away from its drafts. Without it, steering would draw anything."""
    DISTORTION = 1.0
    LEARNING_RATE = 0.04

    def __init__(self, pixels: Tensor, labels: Tensor, weights: Tensor) -> None:
        """`pixels` are working images, which is how the discriminator sees the samples."""
        self.pixels, self.labels = pixels, labels
        self.classes: Tensor = labels.unique()
        self.odds = weights / torch.bincount(labels, weights.double())[labels]
        """Within a class, they add up to 1."""
        # In this order, the n-th class takes up the stretch from n to n + 1.
        self._order = labels.argsort(stable=True)
        self._ends = self.odds[self._order].cumsum(0)

    def pick(self, labels: Tensor, random: torch.Generator) -> Tensor:
        """The index of a sample for each label, drawn by weight."""
        within = torch.rand(labels.shape, generator=random, dtype=torch.float64)
        places = torch.searchsorted(self.classes, labels) + within.clamp(1e-9, 1 - 1e-9)
        return self._order[torch.searchsorted(self._ends, places)]

    @abstractmethod
    def draw(self, labels: Tensor, random: torch.Generator) -> Tensor:
        """A draft for each label."""

    @abstractmethod
    def near_copies(self, drafts: Tensor, label: int) -> Tensor:
        """For each draft of this class, whether it would give a sample away."""
