"""Checkpoints as training frameworks write them."""

import argparse
import collections
import functools
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from fedgant.common.errors import InputError
from fedgant.common.tensors.state_dicts import snapshot
from fedgant.server.startup.starting_weights import read_starting_weights
from fedgant.server.startup.weight_names import match_names


def network(**head):
    layers = {"conv": nn.Conv2d(1, 4, 3), "norm": nn.BatchNorm2d(4)}
    return nn.Sequential(collections.OrderedDict(layers | (head or {"fc": nn.Linear(4, 3)})))


def loaded(model, file="saved.pt"):
    origin, has_head = read_starting_weights(file, "cnn").load_into(model, ("a", "b", "c"))
    return snapshot(model), origin, has_head


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


class AttributeDict(dict):
    pass


class WritesAFile:
    def __reduce__(self):
        return shutil.copyfile, (__file__, "ran")


SAVED = network()
STATE, OTHER = SAVED.state_dict(), network().state_dict()
OBJECTS = {
    "args": argparse.Namespace(out=Path("out"), optimizer=functools.partial(torch.optim.SGD)),
    "hyper_parameters": AttributeDict(lr=0.1, counts=collections.defaultdict(list, a=[1])),
    "best": np.float64(0.9),
    "random": np.random.get_state(),
    "code": WritesAFile(),
    "loss": torch.tensor(0.3),
    "optimizer": {"state": {"conv.weight": {"exp_avg": torch.ones(2, 2)}}},
}


@pytest.mark.parametrize(
    ("content", "origin"),
    [
        ({"state_dict_ema": OTHER, "state_dict": STATE} | OBJECTS, ", under 'state_dict'"),
        ({"state": {"my_weights": STATE}} | OBJECTS, ", under 'state.my_weights'"),
        (STATE | {"epoch": 3, "fc._extra_state": {"version": 2}}, ""),
        (STATE | {"criterion.weight": torch.ones(3), "conv.total_ops": torch.ones(1)}, ""),
        ({name.replace("conv.", "conv._orig_mod."): t for name, t in STATE.items()}, ""),
        (
            prefixed("net.module.", STATE) | {"accuracy.total": torch.ones(1)},
            " (the names that start with 'net.')",
        ),
        (
            prefixed("ema.", OTHER) | prefixed("model.", STATE),
            " (the names that start with 'model.')",
        ),
        (SAVED, ""),
        ({"model": nn.DataParallel(SAVED)}, ", under 'model'"),
    ],
)
def test_the_weights_are_found_and_no_code_is_run(content, origin):
    torch.save(content, "saved.pt")
    weights, *said = loaded(network())
    torch.testing.assert_close(weights, dict(STATE), rtol=0, atol=0)
    assert said == ["saved.pt" + origin, True]
    assert not Path("ran").exists()


def test_a_checkpoint_fills_the_backbone_of_a_model_with_a_head_of_its_own():
    torch.save(STATE, "saved.pt")
    model = nn.ModuleDict({"backbone": network(fc=nn.Identity()), "out": nn.Linear(4, 3)})
    weights, _, has_head = loaded(model)
    assert torch.equal(weights["backbone.conv.weight"], STATE["conv.weight"])
    assert not has_head


def test_an_auxiliary_head_for_other_classes_starts_afresh_too():
    torch.save(network(aux1=nn.Linear(4, 9), fc=nn.Linear(4, 9)).state_dict(), "saved.pt")
    weights, _, has_head = loaded(network(aux1=nn.Linear(4, 3), fc=nn.Linear(4, 3)))
    assert torch.equal(weights["conv.weight"], torch.load("saved.pt")["conv.weight"])
    assert not has_head


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ({"teacher": STATE, "student": OTHER}, {}, "several sets .* teacher and student"),
        (prefixed("q.", STATE) | prefixed("k.", OTHER), {}, "more than once, under 'k.' and 'q.'"),
        ({"stem.kernel": torch.ones(2, 2)}, {}, "another model: it has names such as stem.kernel"),
        ({"epoch": 3}, {}, "holds no state dict"),
        (STATE | {"fc.weight": STATE["fc.weight"].to_sparse()}, {}, "fc.weight in .* is sparse"),
        (STATE | OBJECTS, {"_use_new_zipfile_serialization": False}, "Python object"),
        (STATE | OBJECTS, {"pickle_protocol": 4}, "pickle protocol"),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_explained(content, options, expected):
    torch.save(content, "saved.pt", **options)
    with pytest.raises(InputError, match=expected):
        loaded(network())
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_file_that_is_no_checkpoint_is_called_what_it_is():
    torch.jit.script(SAVED).save("program.pt")
    torch.save(STATE, "short.pt")
    Path("short.pt").write_bytes(Path("short.pt").read_bytes()[:-500])
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    causes = {"program.pt": "TorchScript", "short.pt": "cut short", "pointer.safetensors": "LFS"}
    for file, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            loaded(network(), file)


def test_the_older_names_in_torchvisions_files_are_translated():
    names = {
        "denseblock1.denselayer12.norm.2.bias": "denseblock1.denselayer12.norm2.bias",
        "encoder_layer_0.mlp.linear_2.bias": "encoder_layer_0.mlp.3.bias",
    }
    matched = match_names(dict.fromkeys(names, torch.ones(1)), names.values(), "")
    assert [*matched.tensors] == [*names.values()]


@pytest.mark.parametrize(
    ("model", "mean", "std"),
    [("efficientnet_v2_l", 0.5, 0.5), ("googlenet", 0.5, 0.5), ("densenet121", 0.485, 0.229)],
)
def test_published_weights_bring_their_own_normalisation(model, mean, std, monkeypatch):
    file = torchvision.models.get_model_weights(model).DEFAULT.url.rpartition("/")[2]
    torch.save(STATE, file)
    monkeypatch.setattr(torchvision.models, "get_model", lambda *_, **__: SAVED)
    for weights in (read_starting_weights(source, model) for source in ("imagenet", file)):
        assert (weights.mean[0], weights.std[0]) == (mean, std)
