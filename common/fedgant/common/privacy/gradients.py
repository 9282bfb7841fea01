"""The sum of a batch's clipped gradients, which one image can move by no more than a bound.

Each image goes through the model in a batch of its own, under `torch.func.vmap`. So no layer can
mix two images. A model that writes to a buffer is refused, since that has no noise.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad_and_value, vmap

from fedgant.common.errors import InputError, is_out_of_memory
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import using
from fedgant.common.text import listed

_VALUES_ON_A_CPU, _VALUES_ON_A_GPU = 1 << 22, 1 << 28
"""Of the gradients that are held at once."""
_MARGIN = 1e-4
"""More than float32 can be off by in a gradient's length."""


class _Forward(nn.Module):
    """`functional_call` runs only a module's `forward`."""

    def __init__(self, model: nn.Module, run: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self._run = model, [run]

    def forward(self, x: Tensor) -> Tensor:
        return self._run[0](x)


class ClippedGradients:
    """Adds up the gradients of single images, each cut back to a length of `max_norm`."""

    def __init__(
        self,
        classifier: Classifier,
        max_norm: float,
        class_weights: Sequence[float] = (),
        from_features: bool = False,
        is_mixed: bool = False,
    ) -> None:
        device, task = classifier.device, classifier.task
        module = _Forward(classifier.model, classifier.head if from_features else classifier)
        self._trained = {n: p for n, p in module.named_parameters() if p.requires_grad}
        self.parameters = list(self._trained.values())
        self._device, self._max_norm, self._is_mixed = device, max_norm, is_mixed
        weights = torch.tensor(class_weights, device=device) if class_weights else None
        # Clipping would undo a weight in the loss. That of one label among many has no other place.
        in_loss = weights if classifier.images.is_multi_label else None
        self._weights = None if classifier.images.is_multi_label else weights
        self.bound = max_norm * (1 if self._weights is None else max(class_weights))
        """The most that one image adds to the sum."""
        room = _VALUES_ON_A_CPU if device.type == "cpu" else _VALUES_ON_A_GPU
        self.at_once = max(room // sum(p.numel() for p in self.parameters), 2)
        """How many images to give `add_to` at a time."""
        if not from_features:
            self.at_once = min(self.at_once, classifier.batch_size)

        def loss_of(parameters: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
            return task.loss(functional_call(module, parameters, x[None]), label[None], in_loss)

        self._of_each = vmap(grad_and_value(loss_of), (None, 0, 0), randomness="different")

    def add_to(self, sums: Sequence[Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        """`sums` are float32, one for each of `parameters`. Gives the sum of the losses."""
        parameters = {name: parameter.detach() for name, parameter in self._trained.items()}
        precision = (
            torch.autocast(self._device.type, torch.bfloat16) if self._is_mixed else nullcontext()
        )
        with using(self._device), precision, torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            by_name, losses = self._of_each(parameters, inputs, labels)
        rows = [by_name[name].reshape(len(labels), -1).float() for name in self._trained]
        # `sum` adds pairwise, and `norm` can come out 0.2% short on a long row.
        lengths = torch.stack([row.square().sum(1) for row in rows]).sum(0).sqrt()
        factors = (self._max_norm / (1 + _MARGIN) / lengths).clamp(max=1)
        # A model that is made to give NaN for one image would otherwise show that it is here.
        if not (is_finite := lengths.isfinite()).all():
            factors = torch.where(is_finite, factors, 0)
            rows = [row.nan_to_num(0, 0, 0) for row in rows]
        if self._weights is not None:
            factors = factors * self._weights[labels]
        for total, row in zip(sums, rows, strict=True):
            total.add_((factors @ row).view(total.shape))
        total_loss: Tensor = losses.detach().nan_to_num(0, 0, 0).sum()
        return total_loss


def statistics_to_freeze(model: nn.Module, frozen: frozenset[str]) -> frozenset[str]:
    """The running statistics of BatchNorm and its like, which would be exact means of the images.

    It raises unless they have been trained already, and so can be kept as they are.
    """
    names, untrained = set[str](), []
    for prefix, layer in model.named_modules(remove_duplicate=False):
        if getattr(layer, "track_running_stats", False):
            own = {name for name, _ in layer.named_buffers(prefix, recurse=False)} - frozen
            names |= own
            if own and bool((layer.get_buffer("running_var") == 1).all()):
                untrained.append(prefix)
    if untrained:
        raise InputError(
            f"With privacy.epsilon, a model cannot learn BatchNorm's statistics, and those of "
            f"{listed(untrained, 3)} are untrained. Start from pretrained weights, as with "
            "`weights: imagenet`, whose statistics are then kept. Or choose a model without "
            "BatchNorm: group-norm-cnn, convnext_tiny, or your own with GroupNorm in its place."
        )
    return frozenset(names)


def check_single_images(classifier: Classifier, name: str) -> None:
    """Refuses a model that cannot train image by image, or mixes images when it is tested."""
    images, model = classifier.images, classifier.model
    random = torch.Generator().manual_seed(0)
    noise = torch.randint(256, (2, *images.shape), generator=random).byte()
    x = noise.to(classifier.device)
    buffers = {key: (one, one._version, one.clone()) for key, one in model.named_buffers()}
    shape = (2, len(images.classes)) if images.is_multi_label else (2,)
    gradients = ClippedGradients(classifier, math.inf)
    sums = [torch.zeros_like(p, dtype=torch.float32) for p in gradients.parameters]
    classifier.train()
    try:
        gradients.add_to(sums, x, torch.zeros(shape, dtype=torch.int64, device=x.device))
    # The user's own model runs here, and may raise anything.
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"With privacy.epsilon, the model {name} must train on one image at a time, under "
            f"torch.func.vmap, and it fails ({type(error).__name__}: {error!s:.300}). Take out "
            "what writes to a buffer, or branches on a tensor's values."
        ) from None
    finally:
        classifier.eval()
    beside_noise, beside_black = (
        classifier.predict(torch.stack([noise[0], other]))[0] for other in (noise[1], noise[1] * 0)
    )
    for key, now in model.named_buffers():
        before, version, values = buffers.get(key, (None, 0, now))
        if now is not before or now._version != version or not now.equal(values):
            raise InputError(
                f"With privacy.epsilon, the model {name} may not change a buffer as it runs, and "
                f"it changes {key}. That would be sent without noise. Take out the layer, which "
                "may be a spectral norm."
            )
    if not beside_noise.allclose(beside_black, rtol=_MARGIN, atol=_MARGIN, equal_nan=True):
        raise InputError(
            f"With privacy.epsilon, the model {name} must answer for each image alone, and its "
            "answer depends on the rest of the batch, or on chance. If it has BatchNorm with "
            "track_running_stats=False, use GroupNorm in its place."
        )
