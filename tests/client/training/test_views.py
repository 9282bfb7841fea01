import pytest
import torch
from torch import nn

from fedgant.client.training import views
from fedgant.client.training.trainer import Trainer
from fedgant.common.config.settings import Settings
from fedgant.common.data.images import Images
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze, frozen_tensors
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.state_dicts import add, snapshot, without
from support.datasets import pictures
from support.logs import collecting
from support.states import plan_for

CLASSES = ("bag", "trouser")
X = torch.cat([torch.tensor(pictures(name, 16)) for name in CLASSES])[:, None]
DATA = Images(X, torch.arange(2).repeat_interleave(16))


class Site:
    """One process's model, with the number of images that its backbone has been run on."""

    def __init__(self, augment=False, task="single-label", dropout=0.0, **training):
        torch.manual_seed(0)
        body = nn.Sequential(nn.Conv2d(1, 4, 5, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.model = nn.Sequential(body, nn.Dropout(dropout), nn.Linear(144, 2))
        self.frozen = frozen_tensors(self.model, ["0"], 2)
        freeze(self.model, self.frozen)
        self.initial, self.images = snapshot(self.model), 0
        body[0].register_forward_hook(self._count)
        spec = ImageSpec(classes=CLASSES, shape=(1, 28, 28), augment=augment, task=task)
        self.classifier = Classifier(self.model, spec, torch.device("cpu"))
        settings = Settings(training={"batch_size": 8} | training, audition={"epochs": 3})
        self.plan = plan_for(settings).model_copy(update={"images": spec})

    def _count(self, _, __, output):
        self.images += len(output)

    def trainer(self, name="a", data=DATA, step=None):
        return Trainer(self.plan, name, self.classifier, data, None, self.frozen, step)


@pytest.mark.parametrize(
    ("task", "training"),
    [
        ("single-label", {"fedprox_mu": 0.5}),
        ("single-label", {"optimizer": "adamw", "precision": "bfloat16"}),
        ("multi-label", {}),
    ],
)
def test_without_augmentation_the_diffs_are_those_of_the_whole_model(task, training):
    data = DATA if task == "single-label" else Images(X, nn.functional.one_hot(DATA.y))

    def outcomes(most):
        site = Site(task=task, views=most, **training)
        trainer = site.trainer(data=data)
        trainer.class_weights = (1.0, 3.0)
        if task == "single-label":
            audition = trainer.audition(site.initial, int)
            yield dict(audition.diff), audition.epoch_losses, audition.base_accuracy
        trained = trainer.train_round(1, site.initial, int)
        yield dict(trained.diff), trained.epoch_losses, trained.base_accuracy

    rounding = 3e-3 if "precision" in training else 1e-5
    torch.testing.assert_close([*outcomes(4)], [*outcomes(0)], atol=rounding, rtol=0)


@pytest.mark.parametrize(
    ("augment", "count"), [(False, 1), (["flip"], 2), (["rotate", "flip"], 3), (["crop"], 3)]
)
def test_the_backbone_runs_once_on_each_view_and_on_each_held_out_image(augment, count):
    site = Site(augment)
    site.classifier.keep_features(site.frozen, for_training=True)
    site.images, trainer, held_out = 0, site.trainer(), DATA.select(torch.arange(5))
    with collecting([]) as lines:
        trainer.audition(site.initial, int)
        for number in (1, 2):
            trainer.train_round(number, without(site.initial, site.frozen), int)
            trainer.logits(held_out)
        trainer.logits(held_out, site.initial)
    assert site.images == count * len(DATA) + len(held_out)
    assert sum("The frozen layers run once" in line for line in lines) == 1


def test_views_go_through_every_flip_and_epochs_draw_from_all_of_them():
    site = Site(["flip", "vertical-flip"])
    site.classifier.keep_features(site.frozen, for_training=True)
    made = views.Views(site.classifier, X, 4, 0)
    made.compute(int)
    flipped = [X, X.flip(3), X.flip(2), X.flip(2, 3)]
    expected = torch.stack([site.classifier.features(x) for x in flipped], 1)
    distances = torch.cdist(made.features.view(4, len(X), -1).transpose(0, 1), expected)
    assert distances.argmin(2).sort(1).values.tolist() == [[0, 1, 2, 3]] * len(X)
    assert not distances.argmin(2)[:, 0].any()
    rows = made.pick(torch.full([100], 7), torch.Generator().manual_seed(0))
    assert set(rows.tolist()) == {7, 39, 71, 103}


def test_a_restart_or_another_client_on_the_same_model_changes_no_bit():
    def site():
        return Site(["crop", "flip", "jitter"], dropout=0.3)

    shared, restarted = site(), site()
    shared.trainer("b", DATA.select(torch.arange(9))).audition(shared.initial, int)
    trainer = shared.trainer()
    base = add(shared.initial, trainer.train_round(1, shared.initial, int).diff)
    steady = trainer.train_round(2, without(base, shared.frozen), int)
    again = restarted.trainer().train_round(2, base, int)
    torch.testing.assert_close(dict(steady.diff), dict(again.diff), atol=0, rtol=0)


def test_a_client_whose_rounds_close_too_soon_goes_on_with_its_features():
    def closing():
        if site.images >= number * len(DATA):
            raise TimeoutError

    site, steady = Site(["crop"]), Site(["crop"])
    site.classifier.keep_features(site.frozen, for_training=True)
    site.images, trainer = 0, site.trainer()
    for number in (1, 2):
        with pytest.raises(TimeoutError):
            trainer.train_round(number, site.initial, closing)
    losses = trainer.train_round(3, site.initial, int).epoch_losses
    assert site.images == 3 * len(DATA)
    assert losses == steady.trainer().train_round(3, steady.initial, int).epoch_losses


def test_other_frozen_weights_give_other_features():
    """As when the rounds' model is compressed, and the final one is exact."""
    site, fresh = Site(), Site()
    trainer = site.trainer()
    trainer.train_round(1, site.initial, int)
    trainer.logits(DATA)
    exact = site.initial | {"0.0.weight": site.initial["0.0.weight"] * 1.01}
    assert trainer.logits(DATA, exact).equal(fresh.trainer().logits(DATA, exact))
    expected = fresh.trainer().train_round(1, exact, int).epoch_losses
    assert trainer.train_round(1, exact, int).epoch_losses == expected


def own_step(model, x, labels):
    return nn.functional.cross_entropy(model(x), labels)


@pytest.mark.parametrize(
    ("step", "limit", "reason"),
    [(own_step, 1e9, "a training step of your own"), (None, 50_000, "or lower training.views")],
)
def test_the_log_says_once_why_the_backbone_runs_every_time(step, limit, reason, monkeypatch):
    monkeypatch.setattr(views, "MAX_FEATURE_BYTES", limit)
    site = Site(["crop"])
    trainer = site.trainer(step=step)
    with collecting([]) as lines:
        for number in (1, 2):
            assert trainer.train_round(number, site.initial, int).diff["2.weight"].any()
    (line,) = (line for line in lines if "frozen layers" in line)
    assert "run again in every epoch" in line
    assert reason in line
