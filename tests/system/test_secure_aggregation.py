"""Whole runs with secure aggregation, beside plain ones, and with processes that are killed."""

import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.faults.trial import Trial
from fedgant.common.masking.rules import STAGES
from support.commands import QUICK, fedgant, flags, shortcuts
from support.datasets import write_npz
from support.masking import die_at_each_stage

SMALL = QUICK | {
    "model": "support.models:with_batch_norm",
    "federation.clients": 3,
    "data.partition": "volume",
    "training.batch_size": 8,
    "scoring.evidence": "none",
}
MASKED = {"privacy.secure_aggregation": True}
FEATURES = {
    "scores": {"scoring.evidence": "samples", "federation.rounds": 1},
    "every way of training": {
        "training.freeze": "0",
        "compression.model": "sparse",
        "federation.clients": 4,
        "federation.per_round": 3,
        "federation.lambda": 0.5,
        "federation.server_optimizer": "adam",
    },
}


def report_of(folder):
    return json.loads(Path(folder, "report.json").read_text())


@pytest.mark.parametrize("feature", FEATURES)
def test_the_model_is_the_plain_one(feature):
    settings = SMALL | FEATURES[feature]
    fedgant("run", "--out=plain", *flags(settings))
    fedgant("run", "--out=masked", *flags(settings | MASKED))
    models = (load_file(f"{out}/model.safetensors") for out in ("masked", "plain"))
    torch.testing.assert_close(*models, rtol=0, atol=1e-5)
    masked, plain = report_of("masked"), report_of("plain")
    assert masked["rounds"][-1]["client_accuracy"] is not None
    if feature != "scores":
        return
    for own, usual in zip(masked["clients"], plain["clients"], strict=True):
        assert (own["rounds_credited"], own["gant_last_round"]) == (1, None)
        assert own["share"] == pytest.approx(usual["share"], abs=0.02)
    for check in masked["free_rider_checks"]:
        assert (check["checked"], check["skipped"][0]["reason"]) == (0, "masked")
    record = json.loads(Path("masked/evidence/record.json").read_text())
    diffs = [e["diff"] for e in record["events"] if e["kind"] == "diff-accepted" and e["round"]]
    assert [(diff["epoch_losses"], diff["base_accuracy"]) for diff in diffs] == [([], None)] * 3
    receipts = [f"--receipt={path}" for path in Path("masked/clients").rglob("receipt.json")]
    assert len(receipts) == 3
    assert "nobody could check that" in " ".join(fedgant("verify", "masked", *receipts).split())


def test_it_goes_with_differential_privacy():
    private = {"privacy.epsilon": 3, "scoring.evidence": "private", "model": "cnn"}
    fedgant("run", "--out=run", *flags(SMALL | MASKED | private))
    report = report_of("run")
    assert [(len(r["reported"]), r["train_loss"]) for r in report["rounds"]] == [(3, None)] * 2
    assert all(0 < client["privacy"]["epsilon"] <= 3 for client in report["clients"])


def test_a_kill_of_either_side_at_each_stage_changes_nothing(tmp_path):
    images = write_npz(tmp_path / "images.npz", bag=40, sneaker=40).absolute()
    settings = SMALL | MASKED | {"data.train": images, "data.shape": "[1,8,8]", "model": "cnn"}
    settings |= {"data.partition": "iid"}
    join = [f"--data-root={tmp_path}", "--require-secure-aggregation"]
    undisturbed = Trial(tmp_path / "undisturbed", settings, shortcuts(), join).play()
    (visited := tmp_path / "visited").mkdir()
    dying = shortcuts(functools.partial(die_at_each_stage, visited))
    assert Trial(tmp_path / "killed", settings, dying, join).play().differences(undisturbed) == []
    sides = "client", "coordinator"
    assert {file.name for file in visited.iterdir()} == {
        f"{side} at {stage}" for side in sides for stage in STAGES
    }
