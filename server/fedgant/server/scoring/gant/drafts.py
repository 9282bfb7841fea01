"""The generator's drafts: the images that it starts from, made from the clients' shared samples.

Small images are blends of a class's samples, and large ones are crops.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.data.images import Images
from fedgant.common.data.working_images import Shape, to_working


class SharedSamples(ABC):
    """The clients' shared samples, from which a subclass makes drafts."""

    STEERING = 0.1
    """The weight of steering. With more, a weak joint model would favour its largest client."""
    ANCHOR = 12.0
    """The cost of moving a class away from its drafts. Without it, steering would draw anything."""
    DISTORTION = 1.0
    LEARNING_RATE = 0.04

    def __init__(self, pixels: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Takes the samples as working images, which is how the discriminator sees them."""
        self.pixels, self.labels = pixels, labels
        self.classes: Tensor = labels.unique()
        self.odds = weights / torch.bincount(labels, weights.double())[labels]
        """Each sample's chance of being picked. Within a class, they add up to 1."""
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
        """For each draft of this class, whether it would reveal a sample."""


_SAMPLES_IN_A_BLEND = 12


class Blends(SharedSamples):
    """Drafts for small images, each a random blend of a class's samples.

    Blends have the mean and the covariance of their class, which a GAN would take long to learn.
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


_SMALLEST_CROP = 0.7
"""As a part of each side."""
_FAINT = 0.25


class Crops(SharedSamples):
    """Drafts for large images, each a crop of a sample with a second crop faintly over it.

    Crops keep the edges and textures that a pretrained model relies on, and small blends lose. None
    is mirrored or recoloured, since either can change an image's class.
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


_NEAR = 0.7
"""As a part of the distance from that sample to the nearest other. Few real images come closer."""


def are_near_copies(pixels: Tensor, samples: Tensor) -> Tensor:
    """For each image, whether it is a near-copy of one of the samples of its class.

    If the class has a single sample, every image counts as a copy of it.
    """
    distinct = samples.flatten(1).unique(dim=0)
    spacing = torch.cdist(distinct, distinct).fill_diagonal_(math.inf).amin(1)
    return (torch.cdist(pixels.flatten(1), distinct) < _NEAR * spacing).any(1)
