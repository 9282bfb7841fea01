"""Small models for 1x28x28 images, each with a habit of some library's models."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.nn.utils import parametrizations

from support.models import linear


class _Versioned(nn.Linear):
    """It has extra state that is no tensor and, like MNASNet, must be told its version."""

    def get_extra_state(self):
        return {"format": 2}

    def set_extra_state(self, state):
        assert state == {"format": 2}

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 1
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class _WithEveryHabit(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.hidden = parametrizations.spectral_norm(nn.Linear(784, 16))
        self.aux1 = nn.Linear(16, classes)
        self.fc = _Versioned(16, classes)

    def forward(self, x):
        features = self.hidden(x.flatten(1))
        answer = self.fc(features).softmax(1)
        return (answer, self.aux1(features)) if self.training else SimpleNamespace(logits=answer)


def with_every_habit(num_classes):
    return _WithEveryHabit(num_classes)


def with_softmax(num_classes):
    return linear(num_classes).append(nn.Softmax(1))


def _changing_in_training(model, change):
    model.register_forward_pre_hook(lambda *_: change() if model.training else None)
    return model


def with_a_growing_buffer(num_classes):
    model = linear(num_classes)
    model.register_buffer("seen", torch.zeros(2))
    return _changing_in_training(model, lambda: setattr(model, "seen", torch.zeros(3)))


def with_a_late_buffer(num_classes):
    model = linear(num_classes)
    return _changing_in_training(model, lambda: model.register_buffer("cache", torch.zeros(3)))


def with_an_overflowing_buffer(num_classes):
    model = linear(num_classes)
    model.register_buffer("scale", torch.ones(1))
    return _changing_in_training(model, lambda: setattr(model, "scale", model.scale / 0))


def needs_two_images(num_classes):
    model = with_softmax(num_classes)
    model[1].register_forward_hook(lambda _, __, output: output.squeeze())
    return model
