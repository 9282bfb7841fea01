from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from fedgant.common import tensors
from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from fedgant.server.initial_model import build_initial_model


def initial(classes="abc", **settings):
    images = ImageSpec(classes=tuple(classes), shape=(1, 28, 28))
    classifier = build_initial_model(Settings(**settings), images, torch.device("cpu"))
    return tensors.snapshot(classifier.model)


@pytest.mark.parametrize(("file", "save"), [("w.safetensors", save_file), ("w.pt", torch.save)])
def test_starting_weights_are_loaded(file, save):
    weights = initial(seed=5)
    save({f"_orig_mod.{name}": tensor for name, tensor in weights.items()}, file)
    assert tensors.encode(initial(weights=file)) == tensors.encode(weights)


def test_weights_that_cannot_be_used_are_explained():
    Path("text.pt").write_text("hello")
    torch.save(initial(classes="ab"), "other.pt")
    torch.save({name: t * torch.nan for name, t in initial().items()}, "nan.pt")
    for file, expected in [("text", "not a state dict"), ("other", "not fit"), ("nan", "NaN")]:
        with pytest.raises(InputError, match=expected):
            initial(weights=f"{file}.pt")


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("support.models:five_outputs", "gives 5 outputs for an image, but the run has 3 classes"),
        ("densenet121", "cannot take 1x28x28 images"),
    ],
)
def test_a_model_that_does_not_suit_the_task_is_refused_before_the_start(model, expected):
    with pytest.raises(InputError, match=expected):
        initial(model=model)
