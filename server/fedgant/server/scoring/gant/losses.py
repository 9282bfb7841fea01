"""The formulas of GANT, a GAN whose discriminator takes its targets from the joint model.

After Yu, Zeng, Xiong and Shi, "Incentive mechanism for federated learning based on generative
adversarial network", Journal of Computer Applications 44(2), 2024. The last three are our own.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedgant.common.config.settings import GantSettings
from fedgant.common.learning_task import SINGLE_LABEL

_MIN_SAMPLE_WEIGHT = 1e-3


def doubt(probabilities: Tensor) -> Tensor:
    """Y(x) = min_c |M(x) - c|. The nearest one-hot vector is that of the top class."""
    nearest = functional.one_hot(SINGLE_LABEL.labels(probabilities), probabilities.shape[1])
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

    Both batches have these labels.
    """
    distances = torch.cdist(real.flatten(1), fake.detach().flatten(1))
    nearest = distances.masked_fill(labels[:, None] != labels, math.inf).argmin(1)
    # Unlike plain indexing, index_select has a backward pass that repeats bit for bit.
    return functional.mse_loss(fake.index_select(0, nearest), real)


def sample_weights(is_recognised: Tensor, settings: GantSettings) -> Tensor:
    """Weighs each shared sample. It counts for less if the joint model disputes its label."""
    return torch.where(is_recognised, 1.0, max((1 - settings.alpha) ** 3, _MIN_SAMPLE_WEIGHT))


def steering_losses(logits: Tensor, labels: Tensor, settings: GantSettings) -> Tensor:
    """For each image, how far the joint model is from seeing the class that was asked for."""
    return settings.beta * functional.cross_entropy(logits, labels, reduction="none")
