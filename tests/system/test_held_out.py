"""A run with a rare class through the real command, against scikit-learn on the same images."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn import metrics

from fedgant.cli.verify import verify_folder
from fedgant.common.errors import FedgantError
from fedgant.common.evaluation.sums import Sums
from fedgant.common.tensors.compression import compress, expand
from fedgant.server.logic.events import RunStarted
from fedgant.server.logic.tasks import screen_sums
from fedgant.server.storage.folders import RunFolder
from support.commands import fedgant, flags
from support.datasets import pictures
from support.forgery import editing, forge_a_run_to_match, report_of

MODEL, RUN, SITES = "support.models:linear", Path("run"), ("north", "south")
SETTINGS = {
    "model": MODEL,
    "data.classes": "[bag, trouser]",
    "data.shape": "[1, 28, 28]",
    "federation.rounds": 3,
    "training.lr": 0.001,
    "audition.epochs": 1,
    "scoring.gant.steps": 2,
}
WEIGHTED = {
    "training.class_weights": "balanced",
    "evaluation.metric": "auprc",
    "evaluation.keep": "best",
    "compression.model": "8-bit",
}


def write_site(name, skip, bags, trousers):
    """Noise makes the classes overlap, so that no figure is perfect."""
    x = np.concatenate([pictures("bag", bags, skip), pictures("trouser", trousers, skip)])
    noisy = x + np.random.default_rng(skip).normal(0, 200, x.shape)
    np.savez(name, x=noisy.clip(0, 255).astype(np.uint8), y=[0] * bags + [1] * trousers)


def run(out, settings):
    sites = [f"--data={name}.npz" for name in SITES]
    validation = [f"--validation={name}-held.npz" for name in SITES]
    arguments = [f"--out={out}", "--device=cpu", *sites, *validation]
    return fedgant("run", *arguments, *flags(SETTINGS | settings))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("consortium")):
        write_site("north", 0, 90, 6)
        write_site("south", 100, 62, 2)
        write_site("north-held", 200, 50, 9)
        write_site("south-held", 260, 30, 11)
        run(RUN, WEIGHTED)
    return folder


@pytest.fixture(autouse=True)
def _a_copy(original):
    shutil.copytree(original, ".", dirs_exist_ok=True)
    yield
    torch.set_num_threads(1)


def by_scikit_learn(weights, *sites):
    files = [np.load(f"{name}-held.npz") for name in sites]
    x, y = (np.concatenate([file[key] for file in files]) for key in "xy")
    logits = x.reshape(len(x), -1) / 255 @ weights["1.weight"].numpy().T + weights["1.bias"].numpy()
    score, answers = logits[:, 1] - logits[:, 0], logits.argmax(1)
    return {
        "images": len(y),
        "accuracy": metrics.accuracy_score(y, answers),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, answers),
        "auroc": metrics.roc_auc_score(y, score),
        "auprc": metrics.average_precision_score(y, score),
        "f1": metrics.f1_score(y, answers),
    }


def test_the_figures_are_those_of_the_saved_models_on_the_held_out_images():
    report, folder = report_of(RUN), RunFolder(RUN)
    evaluation, state = report["evaluation"], folder.store.load()
    joint, initial = (
        load_file(folder.model),
        load_file(folder.blobs.path(state.charter.initial_model)),
    )
    base = expand(dict(compress(initial, initial.keys(), "8-bit")))
    pairs = [(evaluation["pooled"], by_scikit_learn(joint, *SITES))]
    for name in SITES:
        diff = load_file(folder.blobs.path(state.clients[name].audition.file))
        alone, site = {key: base[key] + diff[key] for key in diff}, evaluation["sites"][name]
        pairs += [(site["joint"], by_scikit_learn(joint, name))]
        pairs += [(site["alone"], by_scikit_learn(alone, name))]
        assert site["gain"] == site["joint"]["auprc"] - site["alone"]["auprc"]
        assert site["gain_interval"][0] <= site["gain"] <= site["gain_interval"][1]
    for stated, expected in pairs:
        assert {key: stated[key] for key in expected} == pytest.approx(expected, abs=0.002)
    assert 0.5 < evaluation["pooled"]["auroc"] < 1
    assert report["class_weights"] == [160 / 2 / 152, 160 / 2 / 8]
    assert not list(RUN.rglob("audition-logits"))


def test_votes_on_a_rare_class_have_wide_intervals_and_point_to_retraining():
    report = report_of(RUN)
    assert any("scoring.method: retraining" in advice for advice in report["advice"])
    assert all(high - low > 0.4 for low, high in (c["share_interval"] for c in report["clients"]))


def test_without_weights_the_model_is_said_to_be_useless_first_though_scoring_is_off():
    output = run("plain", {"scoring.evidence": "none"})
    plain, weighted = (report_of(folder)["evaluation"] for folder in ("plain", RUN))
    assert plain["pooled"]["recall"][1] == 0 < weighted["pooled"]["recall"][1]
    assert "no better than always answering the commonest class" in plain["warnings"][0]
    assert json.loads(fedgant("status", "plain", "--json"))["warnings"] == plain["warnings"]
    assert output.index("no better than always") < output.index("Done after")


def test_weights_by_name_train_as_the_same_balanced_ones_do():
    weights = f"{{trouser: 10, bag: {160 / 2 / 152}}}"
    run("named", WEIGHTED | {"training.class_weights": weights, "scoring.evidence": "none"})
    assert report_of("named")["model_sha256"] == report_of(RUN)["model_sha256"]


@pytest.mark.parametrize(("shared", "with_scores"), [(True, {"final"}), (False, set())])
def test_counts_by_score_leave_only_where_they_are_pooled(shared, with_scores):
    settings = WEIGHTED | {"evaluation.metric": "f1", "evaluation.share_scores": shared}
    run("sparing", settings)
    folder, evaluation = RunFolder(Path("sparing")), report_of("sparing")["evaluation"]
    state = folder.store.load()
    sent = {
        "audition": state.clients["north"].alone,
        "round": state.rounds[-1].tests.sums["north"],
        "final": state.final_tests.sums["north"],
    }
    for what, stored in sent.items():
        bins = Sums.decode(folder.blobs.path(stored.file).read_bytes(), 2, False).histograms[1].bins
        assert (bins.tolist() != [-rank for rank in range(len(bins))]) == (what in with_scores)
    exact = by_scikit_learn(load_file(folder.model), "north")["auroc"]
    assert evaluation["sites"]["north"]["joint"]["auroc"] == pytest.approx(exact)
    pooled = evaluation["pooled"]
    assert (pooled["auroc"] is not None) == bool(pooled["thresholds"]) == shared
    assert any("sent no counts by score" in note for note in evaluation["notes"]) != shared


def test_a_weight_for_an_unknown_class_is_refused_before_the_run():
    settings = SETTINGS | {"training.class_weights": "{trousers: 10}"}
    output = fedgant("run", "--out=typo", "--data=north.npz", *flags(settings), code=2)
    assert "names 'trousers', and the classes are 'bag' and 'trouser'" in " ".join(output.split())
    assert not Path("typo").exists()


def verify():
    verify_folder(RUN, sorted(file.parent for file in RUN.glob("clients/*/receipt.json")), MODEL)


def event(record, kind, **fields):
    return next(e for e in record["events"] if e["kind"] == kind and fields.items() <= e.items())


def other_weights(record):
    event(record, "class-weights-set")["weights"][1] = 1.0


def other_figure_in_a_round(record):
    event(record, "sums-received", name="south", round=2)["sums"]["value"] = 0.123


def other_gain(record):
    record["evaluation"]["sites"]["north"]["alone"]["auprc"] = 0.123


@pytest.mark.parametrize(
    ("forgery", "cause"),
    [
        (other_weights, "the class weights do not follow"),
        (other_figure_in_a_round, "round 2 0.123 on the held-out images of south"),
        (other_gain, "the audition model 0.123 on the held-out images of north"),
    ],
)
def test_a_forged_figure_does_not_verify(forgery, cause):
    with editing(RUN / "evidence/record.json") as record:
        forgery(record)
    forge_a_run_to_match(RUN)
    with pytest.raises(FedgantError, match=cause):
        verify()


def test_the_result_verifies_and_scoring_again_keeps_the_models_figures():
    verify()
    fedgant("score", RUN, "--model", MODEL, "--device=cpu")
    (again,) = RunFolder(RUN).rescorings()
    assert report_of(again.path)["evaluation"] == report_of(RUN)["evaluation"]
    assert report_of(again.path)["clients"] == report_of(RUN)["clients"]


def test_a_run_whose_coordinator_died_during_a_test_is_scored_and_then_takes_no_more_sums():
    run("cut", {})
    store = RunFolder(Path("cut")).store
    history = store.read()[1]
    first = next(n for n, e in enumerate(history, 1) if e.kind == "sums-received" and e.round == 3)
    with contextlib.closing(sqlite3.connect(store.path)) as database, database:
        database.execute("DELETE FROM events WHERE sequence > ?", [first])
    # A run that had got only so far would have signed no result.
    Path("cut/report.sig").unlink()
    output = " ".join(fedgant("score", "cut", "--model", MODEL, "--device=cpu").split())
    assert "have not all tested the final model" in output
    assert "no better than always answering" in output
    (silent,) = {*SITES} - {history[first - 1].name}
    assert screen_sums(store.load(), silent, 3, False).outcome == "STALE"
    # As when the run's command is given again, to hand out the results.
    store.append(RunStarted(at=1))
    verify_folder(Path("cut"), [], MODEL)
