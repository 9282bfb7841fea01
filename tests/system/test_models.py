"""Models as other libraries write them, through a whole run and the commands that follow it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant.common.documents.report import read_report
from support.commands import QUICK, fedgant, flags
from support.datasets import write_folder

MODEL = "support.ecosystem:with_every_habit"


def test_a_model_with_every_habit_is_checked_trained_scored_verified_and_used():
    sites = [
        f"--data={write_folder(name, **{name: 12, 'sneaker': 5})}" for name in ("bag", "trouser")
    ]
    settings = {"model": MODEL, "data.shape": [1, 28, 28]}
    checked = " ".join(fedgant("check", sites[0], *flags(settings)).split())
    assert "keeps its own fc._extra_state" in checked
    assert "ends in softmax" in checked
    quick = {key: QUICK[key] for key in QUICK if not key.startswith("data.")}
    fedgant("run", "--out=run", *sites, *flags(quick | settings | {"training.lr": 0.3}))
    assert "Verified" in fedgant("verify", "run", "--model", MODEL)

    weights, layer = load_file("run/model.safetensors"), "hidden.parametrizations.weight."
    u, v, matrix = (weights[layer + name] for name in ("0._u", "0._v", "original"))
    assert u @ matrix @ v / torch.linalg.matrix_norm(matrix, 2) == pytest.approx(1, abs=0.01)

    def logits():
        image = next(Path("bag/bag").iterdir())
        answer = json.loads(fedgant("predict", "run", image, "--json", "--model", MODEL))
        return torch.tensor(answer["predictions"][0]["logits"])

    assert read_report("run").images.output == "probabilities"
    probabilities = logits().exp()
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    # An older release took the probabilities themselves for logits, and its runs stay that way.
    report = json.loads(Path("run/report.json").read_text())
    del report["images"]["output"]
    Path("run/report.json").write_text(json.dumps(report))
    torch.testing.assert_close(logits(), probabilities)
