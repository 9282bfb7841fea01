"""The generator's drafts for large images: a crop of a shared sample, over a faint second one."""

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.data.images import Images
from fedgant.common.working_images import Shape, to_working
from fedgant.server.scoring.shared_samples import SharedSamples

_SMALLEST_CROP = 0.7
"""As a part of each side."""
_FAINT = 0.25


class Crops(SharedSamples):
    """Crops keep the edges and textures that a pretrained model goes by, and small blends lose.

    None is mirrored or recoloured, since either can change an image's class.
    """

    LEARNING_RATE = 0.001
    """A pretrained model reacts to blotches of a few grey levels, which faster training leaves."""

    def __init__(self, samples: Images, weights: Tensor, shape: Shape) -> None:
        super().__init__(to_working(samples.x, shape), samples.y, weights)
        self._x, self._size = samples.x, shape[1:]

    def draw(self, labels: Tensor, random: torch.Generator) -> Tensor:
        clear, faint = self._crops(labels, random), self._crops(labels, random)
        return clear.lerp(faint, _FAINT)

    def near_copies(self, drafts: Tensor, label: int) -> Tensor:
        return torch.ones(len(drafts), dtype=torch.bool)

    def _crops(self, labels: Tensor, random: torch.Generator) -> Tensor:
        picked, draws = self.pick(labels, random), torch.rand(len(labels), 3, generator=random)
        crops = []
        for index, (zoom, down, across) in zip(picked, draws.tolist(), strict=True):
            part, crop = _SMALLEST_CROP + (1 - _SMALLEST_CROP) * zoom, self._x[index][None]
            for axis, place in ((2, down), (3, across)):
                length = round(part * crop.shape[axis])
                crop = crop.narrow(axis, round(place * (crop.shape[axis] - length)), length)
            pixels = crop / 127.5 - 1
            crops.append(
                functional.interpolate(pixels, self._size, mode="bilinear", antialias=True)
            )
        return torch.cat(crops)
