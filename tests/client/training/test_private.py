"""DP-SGD as a client runs it. The tests seed the randomness that the product takes from the OS."""

import math
import os
import random

import pytest
import torch
from scipy.stats import beta
from torch import nn

from fedgant.client.training import private
from fedgant.client.training.folds import FoldTrainer
from fedgant.client.training.private import PrivateSgd
from fedgant.client.training.trainer import Trainer
from fedgant.common.config.settings import Settings
from fedgant.common.data.folds import Folds
from fedgant.common.data.holdout import held_out_of_site, left_out_for_validation
from fedgant.common.data.images import Images
from fedgant.common.errors import InputError
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors
from fedgant.common.plan import ImageSpec
from fedgant.common.privacy.gradients import ClippedGradients
from fedgant.common.tensors.state_dicts import snapshot
from support.datasets import pictures
from support.states import plan_for

SPEC = ImageSpec(classes=("bag", "trouser"), shape=(1, 28, 28))
X = torch.cat([torch.tensor(pictures(name, 32)) for name in SPEC.classes])[:, None]
DATA = Images(X, torch.arange(2).repeat_interleave(32))


def plan_of(epsilon=3, rounds=1, spec=SPEC, audition="auto", folds=0, evidence="none", **training):
    settings = Settings(
        privacy={"epsilon": epsilon},
        federation={"rounds": rounds},
        audition={"epochs": audition},
        training={"epochs": 1, "momentum": 0, "lr": 1} | training,
    )
    return plan_for(settings, images=spec, evidence=evidence, retraining_folds=folds)


def linear():
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    return model


def trainer_of(plan, data=DATA, model=None, frozen=frozenset(), samples=None):
    classifier = Classifier(model or linear(), plan.images, torch.device("cpu"))
    sgd = PrivateSgd(plan, samples or len(data))
    return Trainer(plan, "a", classifier, data, None, frozen, None, sgd)


def diff_of(trainer, base):
    return trainer.train_round(1, base, lambda: None).diff["1.weight"].clone()


@pytest.fixture
def seeded(monkeypatch):
    monkeypatch.setattr(os, "urandom", random.Random(0).randbytes)


@pytest.fixture
def batches(monkeypatch):
    """The number of images in each step."""
    sizes, add_to, noise = [0], ClippedGradients.add_to, private.secret_noise

    def counting(self, sums, inputs, labels):
        sizes[-1] += len(labels)
        return add_to(self, sums, inputs, labels)

    def ending(shape):
        sizes.append(0)
        return noise(shape)

    monkeypatch.setattr(ClippedGradients, "add_to", counting)
    monkeypatch.setattr(private, "secret_noise", ending)
    return sizes


def test_batches_are_poisson_at_the_rate_of_the_noisy_count(seeded, batches):
    trainer = trainer_of(plan_of(batch_size=8, epochs=20), samples=128)
    trained = trainer.train_round(1, snapshot(trainer.model), lambda: None)
    spent, sizes = trainer.private.spending, torch.tensor(batches[:-1]).float()
    assert (spent.sample_rate, spent.steps, len(sizes)) == (1 / 16, 320, 320)
    assert float(sizes.mean()) == pytest.approx(4, abs=0.4)
    assert float(sizes.var()) == pytest.approx(4 * 15 / 16, abs=1)
    assert 0 in sizes
    assert (trained.epoch_losses, trained.base_accuracy) == ([], 0)


@pytest.mark.parametrize(("weights", "largest"), [((), 1), ((0.5, 4), 4)])
def test_the_noise_is_what_the_figures_say(seeded, weights, largest):
    trainer = trainer_of(plan_of(batch_size=16), Images(torch.zeros_like(X), DATA.y))
    trainer.class_weights = weights
    expected = trainer.private.spending.noise_multiplier * largest * math.sqrt(4) / 16
    assert float(diff_of(trainer, snapshot(linear())).std()) == pytest.approx(expected, rel=0.06)


def test_no_seed_decides_the_noise_or_the_batches(batches):
    trainer, diffs, drawn = trainer_of(plan_of(batch_size=8, epochs=3)), [], []
    for _ in range(2):
        torch.manual_seed(0)
        diffs.append(diff_of(trainer, snapshot(linear())))
        drawn.append(batches[-25:])
    assert not (diffs[0] == diffs[1]).any()
    assert drawn[0] != drawn[1]


@pytest.mark.parametrize(("rounds", "folds"), [(4, 3), (5, 3), (3, 2), (2, 1), (1, 10)])
def test_the_steps_cover_all_that_any_image_is_trained_in(batches, rounds, folds):
    plan = plan_of(rounds=rounds, folds=folds, evidence="any", batch_size=32)
    trainer, base = trainer_of(plan), snapshot(linear())
    trainer.audition(base, lambda: None, max_epochs=1000)
    for number in range(1, rounds + 1):
        trainer.train_round(number, base, lambda: None)
    steps, solos = torch.full((len(DATA),), len(batches) - 1), FoldTrainer(trainer, None)
    for fold in range(folds):
        before = len(batches)
        solos.solo(fold, base, lambda: None)
        steps[Folds.of_run(DATA, None, plan).training_rows(fold)] += len(batches) - before
    assert steps.unique().tolist() == [trainer.private.spending.steps]


def test_a_head_learns_from_kept_features(seeded):
    torch.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(1, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten())
    model = nn.Sequential(body, nn.Dropout(0.1), nn.Linear(144, 2))
    freeze(model, frozen := frozen_tensors(model, ["0"], 2))
    plan = plan_of(8, spec=SPEC.model_copy(update={"augment": ("flip",)}), epochs=15, batch_size=32)
    trainer = trainer_of(plan, model=model, frozen=frozen)
    diff = trainer.train_round(1, snapshot(model), lambda: None).diff
    assert trainer.current_views(lambda: None)
    assert sorted(diff) == ["2.bias", "2.weight"]
    assert (trainer.logits(DATA).argmax(1) == DATA.y).float().mean() > 0.8


@pytest.mark.parametrize("groups", [None, torch.arange(64) // 3])
def test_one_image_moves_no_other_to_another_side_or_fold(groups):
    plan, data = plan_of(folds=3).model_copy(update={"holdout": 0.3}), Images(X, DATA.y, groups)
    held, folds = held_out_of_site(data, plan, ""), Folds.of_run(data, None, plan).of_image
    assert 8 < held.sum() < 32
    assert folds.unique().tolist() == [0, 1, 2]
    for keep in ~torch.eye(len(X), dtype=torch.bool)[::5]:
        assert (held_out_of_site(data.select(keep), plan, "") == held[keep]).all()
        assert Folds.of_run(data.select(keep), None, plan).of_image.equal(folds[keep])
    if groups is not None:
        assert all(
            len({*held[groups == g]}) == len(folds[groups == g].unique()) == 1 for g in groups
        )


def test_validation_data_may_take_no_image_out_of_training():
    with pytest.raises(InputError, match="In a private run the two must lie apart"):
        left_out_for_validation(DATA, DATA.select(torch.arange(2)), plan_of(), "a", "b")


def measured_epsilon(epsilon, trials=150):
    """A lower bound with 95% confidence, by the audit of Jagielski, Ullman and Oprea (2020).

    The canary lights a corner that is black in every other image. So only its gradient reaches the
    corner's weights, and the guess needs no other knowledge.
    """
    others = X[::8].clone()
    others[:, :, :2, :2] = 0
    canary = torch.zeros_like(others[:1])
    canary[:, :, :2, :2] = 255
    plan, y = plan_of(epsilon, batch_size=8, epochs=2, lr=0.01), DATA.y[::8]
    hits = []
    for data in (Images(others, y), Images(torch.cat([others, canary]), torch.cat([y, y[:1]]))):
        trainer = trainer_of(plan, data, samples=8)
        base = snapshot(trainer.model)
        corners = (diff_of(trainer, base).view(2, 28, 28)[:, :2, :2] for _ in range(trials))
        # Half of what the canary adds in two steps, with a gradient of length 1.
        hits.append(sum(float((c[0] - c[1]).sum()) / 8**0.5 > 0.01 / 8 for c in corners))
    false_high = beta.ppf(0.975, hits[0] + 1, trials - hits[0])
    true_low = beta.ppf(0.025, hits[1], trials - hits[1] + 1)
    return math.log((true_low - 1e-5) / false_high)


def test_a_canary_leaks_less_than_epsilon(seeded):
    assert 0 < measured_epsilon(3) < 3


def test_the_canary_shows_when_the_noise_is_off(seeded, monkeypatch):
    monkeypatch.setattr(private, "secret_noise", torch.zeros)
    assert measured_epsilon(3) > 3
