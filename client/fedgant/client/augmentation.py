"""The usual CIFAR augmentation, on a whole batch at once, on whatever device holds it."""

import torch
from torch import Tensor
from torch.nn import functional

PADDING = 4


def draw_crops(count: int, random: torch.Generator) -> Tensor:
    """For each image: the top, the left, and whether it is mirrored."""
    corners = torch.randint(2 * PADDING + 1, (count, 2), generator=random)
    return torch.cat([corners, torch.randint(2, (count, 1), generator=random)], 1)


def crop_and_flip(x: Tensor, crops: Tensor) -> Tensor:
    """Pads each image with black, crops it back, and mirrors it or not."""
    count, _, height, width = x.shape
    top, left, mirrored = crops.unbind(1)
    padded = functional.pad(x, [PADDING] * 4)
    # A view of every possible crop, from which whole rows are copied.
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)
    cropped = windows[torch.arange(count, device=x.device), :, top, left]
    return torch.where(mirrored.bool().view(-1, 1, 1, 1), cropped.flip(3), cropped)
