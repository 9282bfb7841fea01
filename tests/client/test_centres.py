import pytest
import torch
from torch import nn

from fedgant.client import centres
from fedgant.client.centres import Centres
from fedgant.client.training import train
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.models import build_model
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors import snapshot
from support.datasets import pictures


def resnet(side=28):
    spec = ImageSpec(classes=("bag", "trouser"), shape=(1, side, side))
    return Classifier(build_model("resnet18", spec, 0).double(), spec, torch.device("cpu"))


def trained(classifier, before_step=int):
    x = torch.cat([torch.tensor(pictures(name, 4)) for name in classifier.images.classes])
    data = Images(x[:, None], torch.arange(2).repeat_interleave(4))
    list(train(classifier, data, TrainingSettings(lr=0.001), 0, before_step))
    return snapshot(classifier.model)


def test_the_shortcut_trains_the_same_weights(monkeypatch):
    assert len(Centres(resnet()).weights) == 3
    with_shortcut = trained(resnet())
    monkeypatch.setattr(centres, "_on_single_points", lambda _: [])
    torch.testing.assert_close(with_shortcut, trained(resnet()), atol=1e-8, rtol=0)


def test_it_is_not_taken_for_larger_maps_or_a_users_own_model():
    assert not Centres(larger := resnet(33)).weights
    own = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(1, 2, 3, padding=1), nn.Flatten())
    assert not Centres(Classifier(own, larger.images, larger.device)).weights


def test_training_that_is_broken_off_leaves_the_layers_as_they_were():
    classifier = resnet()
    with pytest.raises(ZeroDivisionError):
        trained(classifier, lambda: 1 / 0)
    assert not any("forward" in vars(layer) for layer in classifier.modules())
