"""The benchmark's quick DP-SGD against the product's."""

import pytest
import torch
from torch import nn

from benchmarks.scores.private.training import Learner, packed
from fedgant.client.training import private
from fedgant.common.data.images import Images
from fedgant.common.models.classifier import Classifier
from support.noise import private_plan


def test_it_takes_the_same_steps_from_the_same_draws(monkeypatch):
    plan, random = private_plan(), torch.Generator().manual_seed(0)
    x = torch.randint(256, (70, 1, 28, 28), generator=random, dtype=torch.uint8)
    data, weights, rows = Images(x, torch.arange(70) % 3), (1.0, 3.0, 0.5), torch.arange(20, 70)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 3))
    start, sgd = packed(model.state_dict()), private.PrivateSgd(plan, 64)
    quick = Learner(data, sgd, weights).trained(start[None], 2, random.manual_seed(1), rows)

    def noise(shape):
        if len(shape) == 2:
            noise.drawn = torch.randn(3, 785, generator=random)
        return noise.drawn[:, :-1] if len(shape) == 2 else noise.drawn[:, -1]

    random.manual_seed(1)
    monkeypatch.setattr(private, "secret_uniform", lambda n: torch.rand(n, generator=random))
    monkeypatch.setattr(private, "secret_noise", noise)
    classifier = Classifier(model, plan.images, torch.device("cpu"))
    list(sgd.train(classifier, data, plan.training, lambda: None, rows, weights))
    assert (quick[0] - start).abs().mean() > 1e-3
    assert packed(model.state_dict()).numpy() == pytest.approx(quick[0].numpy(), abs=1e-5)
