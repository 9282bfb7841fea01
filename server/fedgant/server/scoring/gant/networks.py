"""GANT's generator and discriminator. Both are told the class, and see pixels in [-1, 1]."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgant.common.data.working_images import Shape, working_shape
from fedgant.server.scoring.gant.drafts import SharedSamples
from fedgant.server.scoring.gant.prototypes import Prototypes

_WIDTH = 256


class Generator(nn.Module):
    """Adds its class's learned offset to a draft, and distorts the result."""

    def __init__(self, drafts: SharedSamples | Prototypes, shape: Shape, classes: int) -> None:
        super().__init__()
        channels, height, width = working_shape(shape)
        self.drafts = drafts
        # Half a working image's resolution, too coarse for a pattern that only one model sees.
        self.offsets = nn.Parameter(torch.zeros(classes, channels, height // 2, width // 2))

    def forward(self, drafts: Tensor, labels: Tensor, random: torch.Generator) -> Tensor:
        drafts, labels = drafts.to(self.offsets.device), labels.to(self.offsets.device)
        # Unlike plain indexing, index_select has a backward pass that repeats bit for bit.
        offsets = self.offsets.index_select(0, labels)
        pixels = drafts + functional.interpolate(offsets, drafts.shape[2:], mode="bilinear")
        return distort(pixels, self.drafts.DISTORTION, random)


class Discriminator(nn.Module):
    """Scores how real an image of a given class looks.

    It has one output for each class, bounded to [-1, 1], where every possible target lies.
    """

    def __init__(self, shape: Shape, classes: int) -> None:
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


_SKEW, _SHIFT, _BEND = 0.04, 0.03, 0.025
"""Standard deviations at strength 1, in half image widths."""
_CONTRAST = 0.4
_BEND_POINTS = 4


def distort(pixels: Tensor, strength: float, random: torch.Generator) -> Tensor:
    """Randomly warps each image, and raises its contrast.

    The random draws are made on the CPU, whatever device holds the images.
    """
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
