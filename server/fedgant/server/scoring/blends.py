"""The generator's drafts for small images: random blends of a class's shared samples."""

import math

import torch
from torch import Tensor

from fedgant.server.scoring.near_copies import are_near_copies
from fedgant.server.scoring.shared_samples import SharedSamples

_SAMPLES_IN_A_BLEND = 12


class Blends(SharedSamples):
    """Blends have the mean and the covariance of their class, which a GAN would take long to learn.

    They also mix the clients' samples, so that no test image is any one client's.
    """

    def __init__(self, pixels: Tensor, labels: Tensor, weights: Tensor) -> None:
        super().__init__(pixels, labels, weights)
        self._means = torch.zeros(int(labels.max()) + 1, *pixels.shape[1:])
        self._means.index_add_(0, labels, pixels * self.odds.float().view(-1, 1, 1, 1))

    def draw(self, labels: Tensor, random: torch.Generator) -> Tensor:
        means = self._means[labels]
        blends = means.clone()
        for _ in range(_SAMPLES_IN_A_BLEND):
            amounts = torch.randn(len(labels), 1, 1, 1, generator=random)
            departures = self.pixels[self.pick(labels, random)] - means
            blends += amounts * departures / math.sqrt(_SAMPLES_IN_A_BLEND)
        return blends

    def near_copies(self, drafts: Tensor, label: int) -> Tensor:
        return are_near_copies(drafts.clamp(-1, 1), self.pixels[self.labels == label])
