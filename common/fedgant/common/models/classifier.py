"""Running a model on images."""

import math

import torch
from torch import Tensor, nn

from fedgant.common.learning_task import TASKS
from fedgant.common.models.devices import using
from fedgant.common.models.outputs import read_logits
from fedgant.common.plan import ImageSpec

_VALUES_IN_CACHE = 1 << 18
"""A CPU is quickest while a batch's activations fit its cache."""
_FEW_IMAGES = 16
_VALUES_ON_A_CPU, _VALUES_ON_A_GPU = 1 << 20, 1 << 22
"""These bound the memory that a batch takes."""


class Classifier(nn.Module):
    """A model behind the run's preprocessing. Takes pixels up to 255, and gives float32 logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, images: ImageSpec, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.images = images
        self.task = TASKS[images.task]
        self.device = device
        self.batch_size = batch_size(images.shape, device)
        self.register_buffer("mean", torch.tensor(images.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(images.std).view(-1, 1, 1))
        floating = (p.dtype for p in model.parameters() if p.is_floating_point())
        self._input_dtype = next(floating, torch.float32)
        self.to(device)

    def normalised(self, x: Tensor) -> Tensor:
        return ((x.to(self.device) / 255 - self.mean) / self.std).to(self._input_dtype)

    def output_for(self, x: Tensor) -> object:
        """Whatever the model returns, from which `forward` reads the logits."""
        with using(self.device):
            return self.model(self.normalised(x))

    def forward(self, x: Tensor) -> Tensor:
        return read_logits(self.output_for(x), self.images)

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Logits on the CPU for any number of images, in evaluation mode."""
        self.eval()
        return torch.cat([self(self._fitted(batch)) for batch in x.split(self.batch_size)]).cpu()

    def _fitted(self, x: Tensor) -> Tensor:
        """Resizes images to the run's size, since generated ones may be smaller."""
        if x.shape[2:] == (size := self.images.shape[1:]):
            return x
        return nn.functional.interpolate(x.to(self.device).float(), size, mode="bilinear")


def batch_size(shape: tuple[int, int, int], device: torch.device) -> int:
    """Chooses how many images to predict at once.

    It is at least two, since a model may squeeze away the dimension of a single image.
    """
    values = math.prod(shape)
    if device.type != "cpu":
        return max(_VALUES_ON_A_GPU // values, 2)
    return max(_VALUES_IN_CACHE // values, min(_FEW_IMAGES, _VALUES_ON_A_CPU // values), 2)
