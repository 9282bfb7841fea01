"""DP-SGD for many linear heads at once, with seeded noise. A test holds it to the product's.

A set of heads is one tensor: models x classes x features, with the bias as the last feature.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional

from benchmarks.scores.measured.side_by_side import TRAINING
from fedgant.client.training.private import PrivateSgd
from fedgant.common.config.settings import FederationSettings
from fedgant.common.data.images import Images
from fedgant.server.aggregation.aggregators import fedavg_weights

_ROWS_IN_CACHE = 320


def packed(model):
    return torch.cat([model["1.weight"], model["1.bias"][:, None]], 1)


def unpacked(head):
    return {"1.weight": head[:, :-1].contiguous(), "1.bias": head[:, -1].contiguous()}


def inputs_of(images):
    return functional.pad(images.x.flatten(1) / 255, (0, 1), value=1)


def logits_of(heads, images):
    """Models x images x classes."""
    return (heads.flatten(0, 1) @ inputs_of(images).T).unflatten(0, heads.shape[:2]).mT


@dataclass(frozen=True)
class Learner:
    """One site. Its models all take the same batches and the same noise."""

    data: Images
    private: PrivateSgd
    class_weights: tuple[float, ...] = ()

    def trained(self, heads, epochs, random, rows=slice(None), part=1):
        """`part` is how much of the site's images `rows` are expected to be."""
        spending, samples, classes = self.private.spending, self.private.samples, heads.shape[1]
        x, y = inputs_of(self.data)[rows], self.data.y[rows]
        weights = torch.tensor(self.class_weights or [1.0] * classes)
        size, steps = spending.sample_rate * samples, []
        for _ in range(epochs * round(samples / size)):
            batch = torch.rand(len(x), generator=random) < spending.sample_rate
            noise = torch.randn(heads.shape[1:], generator=random) * spending.noise_multiplier
            targets = functional.one_hot(y[batch], classes).T.float()
            steps.append((x[batch], targets, weights[y[batch]], noise * weights.max()))
        heads = heads.clone()
        for some in heads.split(_ROWS_IN_CACHE // classes):
            flat, velocity = some.flatten(0, 1), torch.zeros_like(some)
            for inputs, targets, weight, noise in steps:
                errors = (flat @ inputs.T).view(len(some), classes, -1).softmax(1).sub_(targets)
                lengths = errors.square().sum(1, keepdim=True).sqrt() * inputs.norm(dim=1)
                errors.mul_(weight / lengths.clamp_min(1))
                velocity.flatten(0, 1).addmm_(errors.flatten(0, 1), inputs, beta=TRAINING.momentum)
                some.sub_(velocity.add_(noise), alpha=TRAINING.lr / size / part)
        return heads


def train_coalitions(learners, start, coalitions, rounds, random):
    samples = {k: learner.private.samples for k, learner in enumerate(learners)}
    weights = torch.zeros(len(coalitions), len(learners))
    for row, coalition in zip(weights, coalitions, strict=True):
        joined = [k for k in samples if coalition >> k & 1]
        row[joined] = torch.tensor(fedavg_weights(samples, joined, FederationSettings()))
    heads = start.expand(len(coalitions), -1, -1)
    for _ in range(rounds):
        averaged = heads.clone()
        for learner, weight in zip(learners, weights.T, strict=True):
            if len(joined := weight.nonzero()[:, 0]):
                diffs = learner.trained(heads[joined], TRAINING.epochs, random) - heads[joined]
                averaged.index_add_(0, joined, weight[joined, None, None] * diffs)
        heads = averaged
    return heads
