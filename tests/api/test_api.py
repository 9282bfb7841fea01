import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedgant import api
from fedgant.common import process
from support.commands import eventually
from support.datasets import pictures, write_folder

CLASSES = ["bag", "trouser"]
PLAIN = {
    "data": {"classes": CLASSES, "shape": (1, 28, 28)},
    "federation": {"clients": 2, "rounds": 2},
    "scoring": {"evidence": "none"},
}


def dataset(count=16, skip=0):
    x = torch.cat([torch.tensor(pictures(name, count, skip)) for name in CLASSES])
    return TensorDataset(x[:, None], torch.arange(2).repeat_interleave(count))


def linear(num_classes=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes))


def smoothed(model, images, labels):
    return functional.cross_entropy(model(images), labels, label_smoothing=0.1)


def test_a_run_on_objects_is_scored_and_leaves_the_callers_things_as_they_were():
    model, threads = linear(), torch.get_num_threads()
    weights, random = model[1].weight.clone(), torch.get_rng_state()
    scored = {"scoring": {"budget": 10, "gant": {"steps": 2}}, "audition": {"epochs": 3}}
    result = api.run(
        PLAIN | scored,
        data={"north": dataset(), "=1+1": write_folder("south", skip=16, bag=8, trouser=8)},
        test=dataset(skip=40),
        model=model,
        training_step=smoothed,
    )
    assert {client.name: client.samples for client in result.report.clients} == {
        "north": 32,
        "=1+1": 16,
    }
    assert sum(client.share for client in result.report.clients) == pytest.approx(1)
    assert result.report.rounds[-1].accuracy > 0.9
    assert api.read_report(result.folder) == result.report
    assert torch.equal(model[1].weight, weights)
    assert torch.equal(torch.get_rng_state(), random)
    assert torch.get_num_threads() == threads
    model.load_state_dict(load_file(result.model_path))


def test_serve_and_join_train_the_model_that_run_does():
    sites, own = (
        {"a": dataset(), "b": dataset(skip=16)},
        {"model": linear, "training_step": smoothed},
    )
    coordinator = api.serve(PLAIN, model=linear, listen="127.0.0.1:0")

    def join(name):
        return api.join(coordinator.address, data=sites[name], name=name, **own)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(join, sites)
    assert first.report.run_id in (first.folder / "report.html").read_text()
    assert first.report == second.report == coordinator.wait().report
    assert (
        first.model_path.read_bytes() == api.run(PLAIN, data=sites, **own).model_path.read_bytes()
    )
    assert api.run(PLAIN, data=sites, model=linear).report.model_sha256 != first.report.model_sha256


def test_an_interrupted_run_leaves_no_thread_and_is_resumed_by_the_same_call(capsys):
    steps, before = [], set(threading.enumerate())
    # A shell's background job starts with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupting(model, images, labels):
        steps.append(None)
        if len(steps) == 6:
            os.kill(os.getpid(), signal.SIGINT)
        return smoothed(model, images, labels)

    def run(step, **arguments):
        config = PLAIN | {"federation": {"rounds": 8}}
        return api.run(
            config, data=[dataset(), dataset(8)], model=linear, training_step=step, **arguments
        )

    with pytest.raises(KeyboardInterrupt):
        run(interrupting)
    # gRPC starts one poller for the whole process.
    eventually(lambda: all("_poll" in t.name for t in set(threading.enumerate()) - before), 20)
    resumed = run(smoothed)
    assert "Resuming run" in capsys.readouterr().out
    assert resumed.report.model_sha256 == run(smoothed, out="whole").report.model_sha256


def test_a_run_is_not_resumed_with_other_layers_frozen():
    model = linear()
    model[1].bias.requires_grad_(False)
    api.serve(PLAIN, model=model, out="run", listen="127.0.0.1:0").close()
    with pytest.raises(api.InputError, match=r"model has changed .* 1\.bias was frozen"):
        api.serve(PLAIN, model=linear(), out="run", listen="127.0.0.1:0")


@pytest.mark.parametrize(
    "model", ["CNN", nn.Sequential(nn.Flatten(), nn.LazyLinear(2))], ids=["name", "lazy"]
)
def test_arguments_as_people_write_them(model):
    config, sites = {"data": {"classes": np.array(CLASSES)}}, [dataset(4)]
    changes = {"federation.rounds": np.int64(1), "scoring.evidence": "none", "data.std": np.ones(3)}
    result = api.run(config, changes, data=sites, model=model, device=torch.device("cpu"))
    assert (result.report.images.classes, len(result.report.rounds)) == (tuple(CLASSES), 1)


def test_a_closed_coordinator_frees_its_folder_and_port():
    first = api.serve(PLAIN, out="run", listen="127.0.0.1:0")
    with pytest.raises(api.FedgantError, match="is in use"):
        api.serve(PLAIN, listen=first.address)
    first.close()
    with pytest.raises(api.FedgantError, match="closed before the end"):
        first.wait()
    api.serve(PLAIN, out="run", listen=first.address).close()


def test_an_error_in_the_callers_code_is_the_cause_of_the_one_raised():
    with pytest.raises(api.FedgantError, match="Training failed") as caught:
        api.run(PLAIN, data=[dataset(), dataset()], training_step=lambda *_: 1 / 0)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: api.run({"rounds": 3}), "did you mean federation.rounds"),
        (lambda: api.run(data="photos"), "images of each client"),
        (lambda: api.run(data=dataset()), "images of each client"),
        (lambda: api.run(data={"a\n": dataset()}), "printable"),
        (lambda: api.run(PLAIN, data=[dataset()] * 2, model=lambda: 3), "not a torch.nn.Module"),
        (lambda: api.join("127.0.0.1:1", max_epsilon=float("nan")), "from 0 up"),
        (lambda: api.read_report("absent"), "Cannot read absent"),
    ],
)
def test_wrong_input_is_explained_and_leaves_no_run(call, expected):
    with pytest.raises(api.InputError, match=expected):
        call()
    assert not Path("runs").exists()


def test_early_stopping_is_in_the_report_and_a_new_run_starts_from_its_model():
    config = PLAIN | {"federation": {"rounds": 50, "patience": 2, "min_improvement": 9}}
    sites = [dataset(), dataset(8)]
    first = api.run(config, data=sites, model=linear)
    assert len(first.report.rounds) == 3
    assert "stopped early, after round 3 of 50" in first.report.notes[0]
    second = api.run(
        PLAIN, {"weights": first.folder, "data.augment": ["flip"]}, data=sites, model=linear
    )
    assert second.report.images.augment == ("flip",)
    receipt = json.loads((second.folder / "clients/1/receipt.json").read_text())
    assert json.loads(receipt["terms"])["initial_model_sha256"] == first.report.model_sha256


def test_the_callers_allocator_is_left_as_it_was(monkeypatch):
    monkeypatch.setattr(process, "_set", lambda *option: changed.append(option))
    changed = []
    coordinator = api.serve(PLAIN, {"federation.clients": 1}, listen="127.0.0.1:0")
    api.join(coordinator.address, data=dataset())
    coordinator.wait()
    api.run(PLAIN, data=[dataset(), dataset(8)])
    assert changed == []
