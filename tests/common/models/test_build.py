import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from fedgant.common.config.user_code import OWN_MODELS
from fedgant.common.errors import InputError
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors import state_dicts

CPU = torch.device("cpu")


def spec(shape=(1, 28, 28), **changes):
    return ImageSpec(classes=("a", "b", "c"), shape=shape, **changes)


@pytest.mark.parametrize(
    ("name", "shape"),
    [*product(OWN_MODELS, [(1, 4, 4), (3, 33, 100), (1, 4, 300)]), ("resnet18", (1, 28, 28))],
)
def test_a_model_gets_the_tasks_classes_and_channels(name, shape):
    classifier = Classifier(build_model(name, spec(shape), 0), spec(shape), CPU)
    assert classifier.predict(torch.zeros(2, *shape, dtype=torch.uint8)).shape == (2, 3)


@pytest.mark.parametrize("init", [[], ["__init__.py"]])
def test_a_library_does_not_hide_a_folder_named_examples(monkeypatch, init):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "examples", raising=False)
    Path("examples").mkdir()
    for name in ("mine.py", *init):
        Path("examples", name).write_text("from torch.nn import Tanh as build")
    try:
        assert isinstance(build_model("examples.mine:build", spec(), 0), torch.nn.Tanh)
    finally:
        for name in ("examples", "examples.mine"):
            sys.modules.pop(name, None)


def test_the_seed_decides_the_initial_model():
    first, again, other = (
        state_dicts.encode(state_dicts.snapshot(build_model("cnn", spec(), seed)))
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_a_compiled_model_has_its_plain_keys():
    compiled = build_model("support.models:compiled", spec(), 0)
    plain = build_model("support.models:with_batch_norm", spec(), 0)
    assert list(compiled.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("absent:build", "No module named 'absent'"),
        ("support.models:absent", "has no attribute 'absent'"),
        ("support.models:not_a_model", "returned a str"),
    ],
)
def test_a_factory_that_fails_is_explained(name, expected):
    with pytest.raises(InputError, match=expected):
        build_model(name, spec(), 0)


def test_pixels_are_scaled_and_then_normalised():
    images = spec((3, 1, 1), mean=(0.5, 0.0, 0.2), std=(0.25, 2.0, 1.0))
    x = torch.tensor([255, 255, 0], dtype=torch.uint8).view(1, 3, 1, 1)
    seen = Classifier(torch.nn.Flatten(), images, CPU).predict(x)
    assert seen[0].tolist() == pytest.approx([2.0, 0.5, -0.2])


@pytest.mark.parametrize("name", ["mnasnet0_5", "mobilenet_v3_small"])
def test_a_torchvision_model_takes_weights_and_its_statistics_keep_up(name):
    model = build_model(name, spec(), 0)
    state_dicts.load_weights(model, state_dicts.snapshot(model))
    stem = next(layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d))
    stem(torch.ones(2, stem.num_features, 1, 1))
    assert stem.running_mean.tolist() == pytest.approx([0.1] * stem.num_features)
