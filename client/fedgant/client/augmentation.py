"""The usual CIFAR augmentation, on a whole batch at once."""

import torch
from torch import Tensor
from torch.nn import functional

PADDING = 4


def crop_and_flip(x: Tensor, random: torch.Generator) -> Tensor:
    """Pads each image with black, crops it back at a random place, and mirrors half of them."""
    count, _, height, width = x.shape
    top, left = torch.randint(2 * PADDING + 1, (2, count, 1), generator=random)
    mirrored = torch.rand(count, 1, generator=random) < 0.5
    rows = top + torch.arange(height)
    columns = left + torch.where(mirrored, torch.arange(width).flip(0), torch.arange(width))
    padded = functional.pad(x, [PADDING] * 4)
    images = torch.arange(count)[:, None, None]
    return padded[images, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2).contiguous()
