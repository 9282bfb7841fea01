"""Random changes to training images, on a whole batch at once, on whatever device holds it."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.plan import ImageSpec

_PADDING = 4
_JITTER_PERCENT = 20


class Augmenter:
    """Applies the run's random augmentations to batches of images."""

    def __init__(self, images: ImageSpec) -> None:
        _, height, width = images.shape
        is_cifar_recipe = images.augment is True
        self._padding = _PADDING if is_cifar_recipe else max(_PADDING, min(height, width) // 8)
        # For each kind: how many numbers an image draws, how many values each has, and the change.
        kinds: dict[str, tuple[int, int, Callable[[Tensor, Tensor], Tensor]]] = {
            "crop": (2, 2 * self._padding + 1, self._crop),
            "flip": (1, 2, lambda x, draws: _where(draws == 1, x.flip(3), x)),
            "vertical-flip": (1, 2, lambda x, draws: _where(draws == 1, x.flip(2), x)),
            "rotate": (1, 4, _rotate),
            "jitter": (2, 2 * _JITTER_PERCENT + 1, _jitter),
        }
        chosen = ("crop", "flip") if images.augment is True else images.augment or ()
        self._kinds = [kinds[name] for name in chosen]
        self._poses = math.prod(values for numbers, values, _ in self._kinds if numbers == 1)
        """The combinations of flips and turns, which are the kinds that draw a single number."""

    def draw(self, count: int, random: torch.Generator, device: torch.device) -> list[Tensor]:
        """Draws the random numbers for `count` images: a tensor for each kind, a row an image."""
        return [
            torch.randint(values, (count, numbers), generator=random).to(device)
            for numbers, values, _ in self._kinds
        ]

    def count_views(self, most: int) -> int:
        """How many fixed views an image needs: `most`, or fewer if flips and turns give no more."""
        is_finite = all(numbers == 1 for numbers, _, _ in self._kinds)
        return min(most, self._poses) if is_finite else most

    def draw_views(
        self, count: int, views: int, random: torch.Generator, device: torch.device
    ) -> list[list[Tensor]]:
        """Draws for each of the fixed views that follow the first, which is the image as it is.

        An image goes through all its flips and turns before it repeats one.
        """
        others = torch.rand(count, self._poses - 1, generator=random).argsort(dim=1, stable=True)
        poses = functional.pad(others + 1, (1, 0))
        drawn = []
        for view in range(1, views):
            draws, pose = self.draw(count, random, device), poses[:, view % self._poses, None]
            for place, (numbers, values, _) in enumerate(self._kinds):
                if numbers == 1:
                    draws[place], pose = (pose % values).to(device), pose // values
            drawn.append(draws)
        return drawn

    def apply(self, x: Tensor, draws: list[Tensor], batch: slice) -> Tensor:
        for (_, _, change), rows in zip(self._kinds, draws, strict=True):
            x = change(x, rows[batch])
        return x

    def _crop(self, x: Tensor, corners: Tensor) -> Tensor:
        """Pads each image with black, and crops it back."""
        count, _, height, width = x.shape
        # A view of every possible crop, from which whole rows are copied.
        windows = functional.pad(x, [self._padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        return windows[torch.arange(count, device=x.device), :, corners[:, 0], corners[:, 1]]


def _rotate(x: Tensor, quarters: Tensor) -> Tensor:
    """Rotates each image by its quarter turns. One that is not square takes only the half turn."""
    x = _where(quarters >= 2, x.rot90(2, (2, 3)), x)
    return _where(quarters % 2 == 1, x.rot90(1, (2, 3)), x) if x.shape[2] == x.shape[3] else x


def _jitter(x: Tensor, draws: Tensor) -> Tensor:
    factors = 1 + (draws - _JITTER_PERCENT) / 100
    brightness, contrast = factors.view(-1, 2, 1, 1, 1).unbind(1)
    mean = x.float().mean((1, 2, 3), keepdim=True)
    return (brightness * (mean + contrast * (x - mean))).clamp(0, 255)


def _where(chosen: Tensor, changed: Tensor, x: Tensor) -> Tensor:
    return torch.where(chosen.view(-1, 1, 1, 1), changed, x)
