"""A shortcut for the 1x1 maps that small images shrink to in a deep network.

There, all of a 3x3 kernel but its centre meets only padding, and so has no gradient. For 32x32
images, that is over half of ResNet-18's weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedgant.common.models.classifier import Classifier


class Centres:
    """The centres of some layers' 3x3 kernels, to be trained in place of the whole kernels."""

    def __init__(self, layers: Sequence[nn.Conv2d]) -> None:
        self.weights = {
            layer: nn.Parameter(layer.weight.detach()[:, :, 1, 1].clone()) for layer in layers
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Makes the layers use `weights` within the block, and then writes those back to them."""
        for layer, centre in self.weights.items():
            vars(layer)["forward"] = partial(_apply, centre, layer.bias)
        try:
            yield
        finally:
            for layer, centre in self.weights.items():
                del vars(layer)["forward"]
                layer.weight.detach()[:, :, 1, 1] = centre.detach()


def _apply(centre: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return functional.linear(x.flatten(1), centre, bias)[:, :, None, None]


def on_single_points(classifier: Classifier) -> list[nn.Conv2d]:
    sizes: dict[nn.Conv2d, torch.Size] = {}

    def note(layer: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        sizes[layer] = inputs[0].shape[2:]

    convolutions = (layer for layer in classifier.modules() if type(layer) is nn.Conv2d)
    if not (layers := [c for c in convolutions if c.weight.requires_grad and _is_plain_3x3(c)]):
        return []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        classifier.predict(torch.zeros(1, *classifier.images.shape))
    return [layer for layer, size in sizes.items() if size == (1, 1)]


def _is_plain_3x3(layer: nn.Conv2d) -> bool:
    form = layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    return form == ((3, 3), (1, 1), (1, 1), 1, "zeros")
