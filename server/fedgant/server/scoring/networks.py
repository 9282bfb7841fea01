"""GANT's generator and discriminator. Both are told the class, and see pixels in [-1, 1]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

NOISE_SIZE = 32
MAX_SIDE = 32
"""Larger images are generated at this size and scaled up."""

_WIDTH = 256
_SCALED_AT_ONCE = 64
"""A whole class of large images would take gigabytes as floats."""


def working_shape(shape: tuple[int, int, int]) -> tuple[int, int, int]:
    channels, height, width = shape
    return channels, min(height, MAX_SIDE), min(width, MAX_SIDE)


def to_working(x: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """From uint8 images of the run's shape."""
    size = working_shape(shape)[1:]
    batches = x.split(_SCALED_AT_ONCE)
    return torch.cat([functional.interpolate(b / 127.5 - 1, size, mode="area") for b in batches])


def from_working(pixels: Tensor, shape: tuple[int, int, int]) -> Tensor:
    """To uint8 images of the run's shape."""
    batches = pixels.detach().split(_SCALED_AT_ONCE)
    scaled = (functional.interpolate(batch, shape[1:], mode="bilinear") for batch in batches)
    return torch.cat([((batch + 1) * 127.5).round().to(torch.uint8) for batch in scaled])


class Generator(nn.Module):
    def __init__(self, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.shape = working_shape(shape)
        self.class_codes = nn.Embedding(classes, NOISE_SIZE)
        self.body = nn.Sequential(
            nn.Linear(2 * NOISE_SIZE, _WIDTH),
            nn.BatchNorm1d(_WIDTH),
            nn.ReLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.BatchNorm1d(_WIDTH),
            nn.ReLU(),
            nn.Linear(_WIDTH, math.prod(self.shape)),
            nn.Tanh(),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        pixels: Tensor = self.body(torch.cat([noise, self.class_codes(labels)], dim=1))
        return pixels.view(-1, *self.shape)


class Discriminator(nn.Module):
    """Has one output for each class, bounded to [-1, 1], where every possible target lies."""

    def __init__(self, shape: tuple[int, int, int], classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(working_shape(shape)), _WIDTH),
            nn.LeakyReLU(0.2),
            nn.Linear(_WIDTH, _WIDTH),
            nn.LeakyReLU(0.2),
            nn.Linear(_WIDTH, classes),
            nn.Tanh(),
        )

    def forward(self, pixels: Tensor, labels: Tensor) -> Tensor:
        by_class: Tensor = self.body(pixels)
        return by_class.gather(1, labels[:, None])[:, 0]
