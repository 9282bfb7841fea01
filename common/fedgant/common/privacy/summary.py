"""A private summary of a client's images: noisy sums of their coarse shapes, class by class.

Sending noisy sums once and fitting a generator to them is the idea of Harder, Adamczewski and Park,
"DP-MERF" (2021). The neighbouring relation is adding or removing one labelled image, and one
release covers the sums and the counts together.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.data.images import Images
from fedgant.common.data.working_images import to_working, working_shape
from fedgant.common.plan import MIN_SAMPLES, ImageSpec
from fedgant.common.privacy.gaussian import noise_deviation, secret_noise
from fedgant.common.tensors.layout import Layout

COUNT_WEIGHT = 0.5
"""What an image adds to its class's count, beside its features. Counts tolerate more noise."""
SENSITIVITY = math.hypot(1, COUNT_WEIGHT)

_FREQUENCIES = 14
_CONTRAST = 0.56
"""The features of an image whose pixels deviate by this much have a length of about 1."""
_BRIGHTNESS_WEIGHT = 0.3
"""At full weight, a dark background would use up most of that length."""
_SUMMED_AT_ONCE = 1024


class Features:
    """The lowest frequencies of an image's cosine transform, cut back to a length of at most 1."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        channels, height, width = working_shape(shape)
        self._down, self._across = _cosine_basis(height), _cosine_basis(width)
        self.shape = (channels, len(self._down), len(self._across))
        scale = 1 / (_CONTRAST * math.sqrt(channels * height * width))
        self._scales = torch.full(self.shape, scale, dtype=torch.float64)
        self._scales[:, 0, 0] *= _BRIGHTNESS_WEIGHT

    def of(self, pixels: Tensor) -> Tensor:
        features = (self._down @ pixels.double() @ self._across.T * self._scales).flatten(1)
        lengths: Tensor = torch.linalg.vector_norm(features, dim=1, keepdim=True)
        return features / lengths.clamp_min(1)

    def to_pixels(self, features: Tensor) -> Tensor:
        return (
            self._down.T @ (features.view(-1, *self.shape) / self._scales) @ self._across
        ).float()


def _cosine_basis(side: int) -> Tensor:
    frequencies = torch.arange(min(side, _FREQUENCIES), dtype=torch.float64)[:, None]
    return functional.normalize(
        torch.cos(math.pi * frequencies * (torch.arange(side) + 0.5) / side)
    )


@dataclass(frozen=True)
class Summary:
    """A client's private summary: the noisy feature sum and the noisy count of each class."""

    sums: Tensor
    """float32: classes x features."""
    counts: Tensor
    """float32. With the noise, a count may be negative."""

    @property
    def samples(self) -> int:
        """What the client claims in place of its true number of images."""
        return max(round(math.fsum(self.counts.tolist())), MIN_SAMPLES)

    def histogram(self, epsilon: float) -> tuple[int, ...]:
        """Estimates the number of images in each class from the noisy counts.

        A count within twice the noise of zero is taken as zero, unless it is the largest.
        """
        least = min(2 * deviation(epsilon) / COUNT_WEIGHT, float(self.counts.max()))
        return tuple(max(round(n), 1) if n >= least else 0 for n in self.counts.tolist())


def deviation(epsilon: float) -> float:
    return noise_deviation(epsilon, SENSITIVITY)


def exact_table(data: Images, spec: ImageSpec) -> Tensor:
    """Computes the summary before noise.

    A class's row has its feature sum, and then its weighted count.
    """
    features = Features(spec.shape)
    table = torch.zeros(len(spec.classes), math.prod(features.shape) + 1, dtype=torch.float64)
    for x, y in zip(data.x.split(_SUMMED_AT_ONCE), data.y.split(_SUMMED_AT_ONCE), strict=True):
        vectors = features.of(to_working(x, spec.shape))
        table.index_add_(0, y, functional.pad(vectors, (0, 1), value=COUNT_WEIGHT))
    return table


def summarise(data: Images, spec: ImageSpec, epsilon: float) -> Summary:
    """Makes a private summary. Each call spends epsilon anew, so the caller keeps the result."""
    table = exact_table(data, spec)
    # Rounding to float32 also drops the last bits, which floating-point attacks read.
    noisy = (table + deviation(epsilon) * secret_noise(table.shape)).float()
    return Summary(noisy[:, :-1].contiguous(), noisy[:, -1] / COUNT_WEIGHT)


def summary_layout(spec: ImageSpec) -> Layout:
    classes = len(spec.classes)
    sums = torch.empty(classes, math.prod(Features(spec.shape).shape), device="meta")
    return Layout({"sums": sums, "counts": torch.empty(classes, device="meta")})
