"""GANT: a GAN whose discriminator takes its targets from the joint model.

After Yu, Zeng, Xiong and Shi, "Incentive mechanism for federated learning based on generative
adversarial network", Journal of Computer Applications 44(2), 2024.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.config.settings import GantSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.seeds import derive_seed
from fedgant.server.scoring.networks import (
    NOISE_SIZE,
    Discriminator,
    Generator,
    from_working,
    to_working,
)

_BATCH_SIZE = 64
_LEARNING_RATE = 1e-3
_ADAM_BETAS = (0.5, 0.999)
_INSTANCE_NOISE = 0.5
"""Added to all that the discriminator sees, or it learns the few shared samples by heart."""


def doubt(probabilities: Tensor) -> Tensor:
    """Y(x) = min_c |M(x) - c|. The nearest one-hot vector is that of the top class."""
    nearest = functional.one_hot(probabilities.argmax(1), probabilities.shape[1])
    distances: Tensor = torch.linalg.vector_norm(probabilities - nearest, dim=1)
    return distances.detach()


def real_targets(y: Tensor, settings: GantSettings) -> Tensor:
    return 1 - settings.alpha * y


def fake_targets(y: Tensor, settings: GantSettings) -> Tensor:
    return settings.mu - settings.beta * y


def discriminator_loss(
    d_real: Tensor, y_real: Tensor, d_fake: Tensor, y_fake: Tensor, settings: GantSettings
) -> Tensor:
    on_real = (real_targets(y_real, settings) - d_real).square().mean()
    on_fake = (fake_targets(y_fake, settings) - d_fake).square().mean()
    return on_real + on_fake


def generator_loss(d_fake: Tensor, y_fake: Tensor, settings: GantSettings) -> Tensor:
    if settings.generator_loss == "minimax":
        return -(fake_targets(y_fake, settings) - d_fake).square().mean()
    return (1 - d_fake).square().mean()


def coverage_loss(real: Tensor, fake: Tensor, labels: Tensor) -> Tensor:
    """Pulls the nearest generated image of its class towards each real one (Li and Malik, 2018).

    Without it, the generator settles on one look for each class. Both batches have these labels.
    """
    distances = torch.cdist(real.flatten(1), fake.detach().flatten(1))
    nearest = distances.masked_fill(labels[:, None] != labels, math.inf).argmin(1)
    # Unlike plain indexing, index_select has a backward pass that repeats bit for bit.
    return functional.mse_loss(fake.index_select(0, nearest), real)


def train_generator(
    joint: Classifier, shared: Images, settings: GantSettings, seed: int, steps: Iterable[int]
) -> Generator:
    """Takes one step for each item of `steps`, through which a caller can follow the progress."""
    shape, classes, device = joint.images.shape, len(joint.images.classes), joint.device
    random = torch.Generator().manual_seed(derive_seed(seed, "gant training"))
    torch.manual_seed(derive_seed(seed, "gant networks"))
    generator = Generator(shape, classes).to(device)
    discriminator = Discriminator(shape, classes).to(device)
    generator_optimizer, discriminator_optimizer = (
        torch.optim.Adam(network.parameters(), _LEARNING_RATE, _ADAM_BETAS, fused=True)
        for network in (generator, discriminator)
    )

    def doubt_about(x: Tensor) -> Tensor:
        return doubt(joint.predict(x).softmax(1)).to(device)

    def noisy(pixels: Tensor) -> Tensor:
        return pixels + _INSTANCE_NOISE * torch.randn(pixels.shape, generator=random).to(device)

    samples = to_working(shared.x, shape).to(device)
    y_real = doubt_about(shared.x)
    # Classes are drawn equally often, however few samples of one were shared.
    odds = 1 / torch.bincount(shared.y)[shared.y]
    for _ in steps:
        batch = torch.multinomial(odds, _BATCH_SIZE, replacement=True, generator=random)
        real, labels = samples[batch], shared.y[batch].to(device)
        fake = generator(torch.randn(_BATCH_SIZE, NOISE_SIZE, generator=random).to(device), labels)
        y_fake = doubt_about(from_working(fake, shape))

        noisy_fake = noisy(fake)
        d_real = discriminator(noisy(real), labels)
        d_fake = discriminator(noisy_fake.detach(), labels)
        discriminator_optimizer.zero_grad()
        discriminator_loss(d_real, y_real[batch], d_fake, y_fake, settings).backward()
        discriminator_optimizer.step()

        generator_optimizer.zero_grad()
        loss = generator_loss(discriminator(noisy_fake, labels), y_fake, settings)
        loss += settings.coverage * coverage_loss(real, fake, labels)
        loss.backward(inputs=list(generator.parameters()))
        generator_optimizer.step()
    return generator.eval()
