"""A private run with held-out tests and retraining, through the real commands."""

import contextlib
import json
import re
from pathlib import Path

import pytest

from fedgant.cli.verify import verify_folder
from fedgant.server.logic import events
from fedgant.server.storage.folders import RunFolder
from support.commands import fedgant, flags
from support.datasets import write_npz
from support.forgery import report_of

MODEL, SITES = "support.models:linear", ("north", "south", "west")
SETTINGS = {
    "model": MODEL,
    "data.classes": "[bag, sneaker]",
    "data.shape": "[1, 28, 28]",
    "privacy.epsilon": 30,
    "federation.rounds": 2,
    "evaluation.holdout": 0.3,
    "evaluation.metric": "balanced-accuracy",
    "scoring.method": "retraining",
    "scoring.evidence": "private",
    "scoring.gant.steps": 2,
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The run's folder, and what was printed."""
    folder = tmp_path_factory.mktemp("consortium")
    with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder / "state"))
        data = [write_npz(f"{n}.npz", 100 * k, bag=100, sneaker=100) for k, n in enumerate(SITES)]
        sites = [f"--data={file}" for file in data]
        return folder / "run", fedgant("run", "--out=run", "--device=cpu", *sites, *flags(SETTINGS))


def test_the_result_verifies_with_the_receipts(ran):
    run, _ = ran
    receipts = sorted(file.parent for file in run.glob("clients/*/receipt.json"))
    verify_folder(run, receipts, MODEL)
    sites = report_of(run)["evaluation"]["sites"]
    assert len(receipts) == len(SITES)
    for receipt in (json.loads((folder / "receipt.json").read_text()) for folder in receipts):
        name, tested = receipt["name"], receipt["tested"]
        assert tested.keys() == {"audition", "final"}
        assert tested["final"]["value"] == sites[name]["joint"]["balanced_accuracy"]


def test_the_figures_are_noisy_and_every_reader_is_told(ran):
    run, output = ran
    evaluation = report_of(run)["evaluation"]
    pooled = evaluation["pooled"]
    assert (pooled["noise"] > 0, pooled["loss"], pooled["roc"]) == (True, None, [])
    low, high = pooled["intervals"]["balanced_accuracy"]
    assert 0.5 < low < pooled["balanced_accuracy"] <= high
    assert all(site["gain_interval"] for site in evaluation["sites"].values())
    assert re.search(r"at about \S+ held-out balanced accuracy \(\S+ to \S+\)", output)
    for text in (output, (run / "report.html").read_text()):
        words = re.sub(r"\s+", " ", text)
        assert "held-out figures are noisy" in words
        assert "each member trained only alone" in words


def test_no_round_is_tested_and_no_coalition_trains(ran):
    run, _ = ran
    _, history = RunFolder(run).store.read()
    assert not any(isinstance(event, events.BundleAveraged) for event in history)
    tests = [event for event in history if isinstance(event, events.SumsReceived)]
    assert [(one.round, one.sums.gain_interval) for one in tests] == [(0, None)] * 3 + [
        (2, None)
    ] * 3
    report = report_of(run)
    assert report["class_weights"] is None
    assert report["value_together"] > 0.7
    assert sum(client["share"] for client in report["clients"]) == pytest.approx(1)
    assert not any(client["flags"] for client in report["clients"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"evaluation.metric": "auprc"}, "few highest scores"),
        ({"evaluation.metric": "f1", "scoring.method": "retraining"}, "only right and wrong"),
        ({"evaluation.metric": "auroc"}, "only for two classes"),
    ],
)
def test_what_the_noisy_counts_cannot_give_is_refused_before_the_start(changes, reason):
    settings = {"privacy.epsilon": 3, "scoring.evidence": "none"} | changes
    assert reason in re.sub(r"\s+", " ", fedgant("run", "--out=run", *flags(settings), code=2))
    assert not Path("run").exists()
