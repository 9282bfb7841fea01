"""Random changes of pose and contrast. Images that every model gets right tell none apart."""

import torch
from torch import Tensor
from torch.nn import functional

_SKEW, _SHIFT, _BEND = 0.04, 0.03, 0.025
"""Standard deviations at strength 1, in half image widths."""
_CONTRAST = 0.4
_BEND_POINTS = 4


def distort(pixels: Tensor, strength: float, random: torch.Generator) -> Tensor:
    """The draws are the CPU's, whatever device holds the images."""
    count, _, height, width = pixels.shape
    device = pixels.device

    def normal(*shape: int) -> Tensor:
        return strength * torch.randn(count, *shape, generator=random)

    poses = torch.eye(2, 3) + normal(2, 3) * torch.tensor([_SKEW, _SKEW, _SHIFT])
    knots = _BEND * normal(2, _BEND_POINTS, _BEND_POINTS).to(device)
    bends = functional.interpolate(knots, (height, width), mode="bicubic").permute(0, 2, 3, 1)
    grid = functional.affine_grid(poses.to(device), list(pixels.shape), align_corners=False) + bends
    moved = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    brightness = moved.mean((1, 2, 3), keepdim=True)
    contrast = 1 + strength * _CONTRAST * torch.rand(count, 1, 1, 1, generator=random)
    return (brightness + contrast.to(device) * (moved - brightness)).clamp(-1, 1)
