"""Every command that takes --device, on a pretend GPU everywhere and on a real one where present.

A feature that touches tensors gets a row in FEATURES.
"""

import functools
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer

from benchmarks.faults import processes
from fedgant.cli.main import app
from support import pretend_gpu
from support.commands import QUICK, await_output, fedgant, flags, shortcuts
from support.datasets import garments, write_folder

FEATURES = {
    "samples": {
        "model": "support.models:with_batch_norm",
        "data.augment": "[crop, flip, vertical-flip, rotate, jitter]",
        "compression.diffs": "8-bit",
        "training.fedprox_mu": 0.01,
        "scoring.cross_check": True,
    },
    "a frozen backbone": {
        "model": "support.models:with_batch_norm",
        "training.freeze": "backbone",
        "data.augment": "[crop, flip]",
        "compression.model": "8-bit",
        "scoring.cross_check": True,
    },
    "held-out images": {"evaluation.holdout": 0.2, "training.class_weights": "balanced"},
    "retraining": {"scoring.method": "retraining", "scoring.folds": 2},
    "retraining a head": {
        "scoring.method": "retraining",
        "scoring.evidence": "none",
        "training.freeze": "backbone",
        "evaluation.holdout": 0.2,
    },
    "local layers": {
        "model": "support.models:with_batch_norm",
        "training.local_layers": "norm",
        "scoring.method": "retraining",
        "scoring.evidence": "none",
        "scoring.folds": 1,
        "evaluation.holdout": 0.2,
    },
    "sparse": {
        "model": "support.models:with_batch_norm",
        "compression.diffs": "sparse",
        "compression.model": "sparse",
    },
    "secure aggregation": {
        "model": "support.models:with_batch_norm",
        "privacy.secure_aggregation": True,
        "federation.clients": 3,
        "training.freeze": "0",
    },
    "a server optimizer": {"federation.server_optimizer": "adam"},
    "scaffold": {"training.scaffold": True, "compression.model": "16-bit"},
    "private": {"model": "support.models:CallsCuda", "scoring.evidence": "private"},
    "differential privacy": {
        "privacy.epsilon": 3,
        "model": "support.models:linear",
        "training.epochs": 1,
        "scoring.evidence": "private",
        "data.augment": "[crop, flip]",
        "training.class_weights": "balanced",
    },
    "other libraries' habits": {"model": "support.ecosystem:with_every_habit"},
}
SMALL = QUICK | {"data.limit": 96, "audition.epochs": 1, "scoring.gant.steps": 2}


def _prepare(environment, install):
    os.environ.update(environment)
    shortcuts(install)()


@pytest.fixture(params=["pretend", "cuda"])
def on_gpu(request, tmp_path):
    """Starts a command with --device cuda."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no cuda device")
    commands = []

    def start(*arguments, largest_tensor=sys.maxsize):
        install = functools.partial(pretend_gpu.install, largest_tensor)
        if request.param == "cuda":
            install = functools.partial(_limit_memory, largest_tensor)
        prepare = functools.partial(_prepare, dict(os.environ), install)
        title, words = f"gpu-{len(commands)}", [*arguments, "--device=cuda"]
        commands.append(processes.Command(tmp_path, title, words, prepare).start())
        return commands[-1]

    start.name = f"{request.param}:0"
    yield start
    for command in commands:
        command.kill()


def _limit_memory(size):
    if size < sys.maxsize:
        torch.cuda.set_per_process_memory_fraction(0.0)


def test_these_are_all_the_commands_that_take_a_device():
    commands = typer.main.get_command(app).commands
    taking = {name for name in commands if "device" in (p.name for p in commands[name].params)}
    assert taking == {"run", "serve", "join", "check", "score", "predict", "evaluate"}


@pytest.mark.parametrize("feature", FEATURES)
def test_check_run_and_score(feature, on_gpu):
    settings = flags(SMALL | FEATURES[feature])
    check, run = on_gpu("check", *settings), on_gpu("run", "--out=run", *settings)
    assert f"Training works on {on_gpu.name}" in check.finish()
    assert f"The coordinator runs on {on_gpu.name}" in run.finish()
    assert f"Training on {on_gpu.name}" in Path("run/clients/1/client.log").read_text()
    assert "The shares are the same" in on_gpu("score", "run").finish()


def test_a_multi_label_run_which_has_no_scores(on_gpu):
    x, y = garments(48)
    np.savez("site.npz", x=x, y=y)
    data = {"data.task": "multi-label", "data.shape": "[1, 28, 28]", "data.test": "site.npz"}
    own = {"data.train": "site.npz", "model": "support.models:with_sigmoid"}
    settings = flags(SMALL | data | own | {"training.class_weights": "balanced"})
    check, run = on_gpu("check", *settings), on_gpu("run", "--out=run", *settings)
    assert f"Training works on {on_gpu.name}" in check.finish()
    assert f"The coordinator runs on {on_gpu.name}" in run.finish()


def test_serve_join_predict_and_evaluate_agree_with_the_cpu(on_gpu):
    mixed = flags(SMALL | {"scoring.evidence": "any"})
    serve = on_gpu("serve", "--out=run", "--listen=127.0.0.1:0", *mixed)
    address = await_output(serve, r"listens on (\S+),")[1]
    for client in [on_gpu("join", address, f) for f in ("--share-samples", "--max-epsilon=2")]:
        assert f"Training on {on_gpu.name}" in client.finish()
    serve.finish()
    fedgant("verify", "run")
    asked = "predict", "run", write_folder("site", bag=2), "--json"
    there, here = (
        torch.tensor([answer["logits"] for answer in json.loads(output)["predictions"]])
        for output in (on_gpu(*asked).finish(), fedgant(*asked, "--device=cpu"))
    )
    torch.testing.assert_close(there, here, atol=1e-3, rtol=0)
    asked = "evaluate", "run", "--data=site", "--json"
    there, here = (
        json.loads(output)["loss"]
        for output in (on_gpu(*asked).finish(), fedgant(*asked, "--device=cpu"))
    )
    assert there == pytest.approx(here, abs=1e-3)


@pytest.mark.parametrize(
    ("command", "largest_tensor"),
    # The first kernel fails, or moving the model, or its trial, or the user's own function.
    [
        (["run"], 0),
        (["serve", "--listen=127.0.0.1:0"], 100),
        (["check", "--set=model=support.models:CallsCuda"], 4_100),
        (["check", "--set=model=support.models:CallsCuda"], 8),
    ],
)
def test_a_full_gpu_is_named_and_leaves_no_run(command, largest_tensor, on_gpu):
    output = on_gpu(*command, *flags(SMALL), largest_tensor=largest_tensor).finish(1)
    assert re.search(r"Error: The GPU is out of memory.*--device cpu", output)
    assert not Path("runs").exists()
