"""Local SGD."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.client.augmentation import crop_and_flip
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.seeds import derive_seed


def train(
    classifier: Classifier,
    data: Images,
    settings: TrainingSettings,
    seed: int,
    before_step: Callable[[], None],
) -> Iterator[float]:
    """Trains for `settings.epochs`, giving the mean loss after each. `before_step` may raise."""
    # Dropout draws from the global generator.
    torch.manual_seed(derive_seed(seed, "dropout"))
    random = torch.Generator().manual_seed(derive_seed(seed, "batches"))
    optimizer = torch.optim.SGD(classifier.parameters(), settings.lr, settings.momentum)
    device = classifier.device
    for _ in range(settings.epochs):
        classifier.train()
        total = torch.zeros((), device=device)
        for batch in batches(len(data), settings.batch_size, random):
            before_step()
            x, y = data.x[batch], data.y[batch].to(device)
            logits = classifier(crop_and_flip(x, random) if classifier.images.augment else x)
            loss = functional.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(batch)
        yield float(total) / len(data)


def batches(count: int, batch_size: int, random: torch.Generator) -> list[Tensor]:
    """A last batch of one would crash BatchNorm, so it joins the batch before it."""
    order = torch.randperm(count, generator=random)
    return list(order.tensor_split(list(range(batch_size, count - 1, batch_size))))
