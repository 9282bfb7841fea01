"""The local training loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedgant.client.training.augmentation import Augmenter
from fedgant.client.training.centres import Centres, on_single_points
from fedgant.client.training.optimizer import make_optimizer
from fedgant.common import logs
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import (
    describe_device,
    has_room,
    lacks_bfloat16,
    seed_generators,
    using,
)
from fedgant.common.models.outputs import read_logits
from fedgant.common.seeds import derive_seed

_logger = logs.get_logger(__name__)

TrainingStep = Callable[[nn.Module, Tensor, Tensor], Tensor]
"""From the model, a batch of normalised images and their labels to the batch's mean loss."""


def train(
    classifier: Classifier,
    data: Images,
    settings: TrainingSettings,
    seed: int,
    before_step: Callable[[], None],
    is_built_in: bool = False,
    *,
    rows: Tensor | None = None,
    step: TrainingStep | None = None,
    class_weights: Sequence[float] = (),
) -> Iterator[float]:
    """Trains for `settings.epochs`, giving the mean loss after each. `before_step` may raise.

    `rows` limits it to those images, which may be too many to copy.

    Only a built-in model gets the shortcuts. A fused optimizer takes each parameter for dense
    memory, and needs the same ones to have a gradient in every step. Other code might also share a
    layer's weights, or change the size of its maps.
    """
    # Dropout draws from the global generators.
    seed_generators(derive_seed(seed, "dropout"), classifier.device)
    random = torch.Generator().manual_seed(derive_seed(seed, "batches"))
    device, is_known = classifier.device, is_built_in and not step
    # Weight decay moves a whole kernel, gradient or not.
    centres = Centres(
        on_single_points(classifier) if is_known and not settings.weight_decay else []
    )
    trained = [parameter for parameter in classifier.parameters() if parameter.requires_grad]
    optimizer = make_optimizer([*trained, *centres.weights.values()], settings, fused=is_known)
    is_mixed, augmenter = settings.precision == "bfloat16", Augmenter(classifier.images)
    x, y = data.x.to(device if has_room(device, data.x.nbytes) else "cpu"), data.y.to(device)
    rows, step = (
        torch.arange(len(data)) if rows is None else rows,
        step or _default_step(classifier, class_weights),
    )
    for _ in range(settings.epochs):
        classifier.train()
        total = torch.zeros((), device=device)
        order = rows[torch.randperm(len(rows), generator=random)]
        with using(device), centres.in_use():
            for pixels, labels in _epoch(x, y, order, settings.batch_size, augmenter, random):
                before_step()
                optimizer.zero_grad()
                with torch.autocast(device.type, torch.bfloat16) if is_mixed else nullcontext():
                    loss = step(classifier.model, classifier.normalised(pixels), labels)
                if not (isinstance(loss, Tensor) and loss.ndim == 0):
                    raise TypeError("a training step must return its mean loss, a scalar tensor")
                loss.backward()
                optimizer.step()
                total.add_(loss.detach(), alpha=len(labels))
        optimizer.zero_grad()
        yield float(total) / len(rows)


def warn_about_precision(settings: TrainingSettings, device: torch.device) -> None:
    if settings.precision == "bfloat16" and lacks_bfloat16(device):
        _logger.warning(
            f"Warning: training.precision is bfloat16, which {describe_device(device)} can only "
            "imitate here. Training may be many times slower than with float32."
        )


def _default_step(classifier: Classifier, class_weights: Sequence[float]) -> TrainingStep:
    task, images = classifier.task, classifier.images
    weights = torch.tensor(class_weights, device=classifier.device) if class_weights else None
    return lambda model, x, labels: task.loss(read_logits(model(x), images), labels, weights)


def _epoch(
    x: Tensor, y: Tensor, order: Tensor, size: int, augmenter: Augmenter, random: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields one epoch's augmented batches, with their labels.

    Its draws are made on the CPU and moved once, so that no step has to wait for a GPU.
    """
    draws = augmenter.draw(len(order), random, y.device)
    labels, order = y[order], order.to(x.device)
    for batch in batches(len(order), size):
        pixels = x.index_select(0, order[batch])
        if pixels.device != y.device:
            pixels = (pixels.pin_memory() if y.is_cuda else pixels).to(
                y.device, non_blocking=y.is_cuda
            )
        yield augmenter.apply(pixels, draws, batch), labels[batch]


def batches(count: int, batch_size: int) -> list[slice]:
    """Cuts `count` images into batches.

    A last batch of one would crash BatchNorm, so it joins the batch before it.
    """
    edges = [0, *range(batch_size, count - 1, batch_size), count]
    return [slice(start, stop) for start, stop in pairwise(edges)]
