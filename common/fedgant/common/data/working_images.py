"""The small images, with pixels in [-1, 1], on which summaries and GANT's networks work."""

import math

import torch
from torch import Tensor
from torch.nn import functional

Shape = tuple[int, int, int]
"""Channels, height and width."""

WORKING_SIDE = 32

_VALUES_SCALED_AT_ONCE = 1 << 20
"""A whole class of large images would take gigabytes as floats."""


def working_shape(shape: Shape) -> Shape:
    channels, height, width = shape
    return channels, min(height, WORKING_SIDE), min(width, WORKING_SIDE)


def to_working(x: Tensor, shape: Shape) -> Tensor:
    """Converts uint8 images of the run's shape to working images."""
    size = working_shape(shape)[1:]
    batches = x.split(_scaled_at_once(shape))
    return torch.cat([functional.interpolate(b / 127.5 - 1, size, mode="area") for b in batches])


def from_working(pixels: Tensor, shape: Shape) -> Tensor:
    """Converts working images to uint8 images of this shape."""
    batches = pixels.detach().split(_scaled_at_once(shape))
    scaled = (functional.interpolate(batch, shape[1:], mode="bilinear") for batch in batches)
    return torch.cat([((batch + 1) * 127.5).round().to(torch.uint8) for batch in scaled])


def _scaled_at_once(shape: Shape) -> int:
    return max(_VALUES_SCALED_AT_ONCE // math.prod(shape), 1)
