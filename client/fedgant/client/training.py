"""Local SGD."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.client.augmentation import crop_and_flip, draw_crops
from fedgant.client.centres import Centres, on_single_points
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.devices import has_room
from fedgant.common.inference import Classifier
from fedgant.common.seeds import derive_seed


def train(
    classifier: Classifier,
    data: Images,
    settings: TrainingSettings,
    seed: int,
    before_step: Callable[[], None],
    is_built_in: bool = False,
) -> Iterator[float]:
    """Trains for `settings.epochs`, giving the mean loss after each. `before_step` may raise.

    Only a built-in model gets the shortcuts. Fused SGD takes each parameter for dense memory, and
    needs the same ones to have a gradient in every step. Another model might also share a layer's
    weights, or change the size of its maps.
    """
    # Dropout draws from the global generator.
    torch.manual_seed(derive_seed(seed, "dropout"))
    random = torch.Generator().manual_seed(derive_seed(seed, "batches"))
    device, centres = (
        classifier.device,
        Centres(on_single_points(classifier) if is_built_in else []),
    )
    parameters = [*classifier.parameters(), *centres.weights.values()]
    optimizer = torch.optim.SGD(
        parameters, settings.lr, settings.momentum, fused=is_built_in or None
    )
    is_mixed, augment = settings.precision == "bfloat16", classifier.images.augment
    x, y = data.x.to(device if has_room(device, data.x.nbytes) else "cpu"), data.y.to(device)
    for _ in range(settings.epochs):
        classifier.train()
        total = torch.zeros((), device=device)
        with centres.in_use():
            for pixels, labels in _epoch(x, y, settings.batch_size, augment, random):
                before_step()
                optimizer.zero_grad()
                with torch.autocast(device.type, torch.bfloat16) if is_mixed else nullcontext():
                    loss = functional.cross_entropy(classifier(pixels), labels)
                loss.backward()
                optimizer.step()
                total.add_(loss.detach(), alpha=len(labels))
        optimizer.zero_grad()
        yield float(total) / len(data)


def _epoch(
    x: Tensor, y: Tensor, batch_size: int, augment: bool, random: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Its draws are made on the CPU and moved once, so that no step has to wait for a GPU."""
    order = torch.randperm(len(y), generator=random)
    crops = draw_crops(len(y), random).to(y.device) if augment else None
    labels, order = y[order], order.to(x.device)
    for batch in batches(len(y), batch_size):
        pixels = x.index_select(0, order[batch])
        if pixels.device != y.device:
            pixels = pixels.pin_memory().to(y.device, non_blocking=True)
        yield pixels if crops is None else crop_and_flip(pixels, crops[batch]), labels[batch]


def batches(count: int, batch_size: int) -> list[slice]:
    """A last batch of one would crash BatchNorm, so it joins the batch before it."""
    edges = [0, *range(batch_size, count - 1, batch_size), count]
    return [slice(start, stop) for start, stop in pairwise(edges)]
