"""What `fedgant check` says of rare classes, groups and the split."""

import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from fedgant.cli.check.command import CheckOptions, run_check
from fedgant.common.errors import InputError
from support.clients import take_part
from support.clinics import CLINIC, clinic_arrays, write_clinic, write_clinic_table
from support.commands import fedgant
from support.wire import coordinator

SHAPE = "data.shape=[1, 28, 28]"
HOLDOUT = "evaluation.holdout=0.25"


@pytest.fixture
def check(capsys):
    def run(sites, *assignments, model=None):
        run_check(CheckOptions(None, [SHAPE, *assignments], sites, model, "cpu", None, None))
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


def test_it_shows_the_imbalance_the_groups_and_the_split_of_each_site_and_of_all(check):
    sites = [write_clinic_table("north.csv", common=48), write_clinic("south.npz", skip=150)]
    output = check(sites, HOLDOUT)
    north, together = output.split("south: 84 images")[0], output.split("2 sites together")[1]
    assert "imbalanced: trouser is in 7.69% of the images, and bag is in 92.3%" in north
    assert "It has 52 groups, such as patients, and the largest has 3 images" in north
    assert "trouser 9 (3) 3 (1) 3 (1) 6 (2)" in north
    assert "All images 117 (39) 39 (13) 14 (9) 90 (30)" in north
    assert "trouser 18 (6) 6 (2)" in together
    assert "Set training.class_weights to balanced" in together
    assert "always answers bag gets 90.0%" in together
    assert "Few cases are held out of trouser (6 images in 2 groups), so" in together
    assert "The sample batches show 2 cases of trouser" in together
    assert "secret" not in output


def test_the_advice_goes_once_it_is_followed(check):
    site = write_clinic("north.npz", common=100, rare=20, views=1)
    assert check([site]).count("Advice:") == 3
    followed = (
        "training.class_weights=balanced",
        "evaluation.metric=auroc",
        "evaluation.holdout=0.5",
    )
    output = check([site], *followed)
    assert "Advice:" not in output
    assert "the class weights are 3 for trouser and 0.6 for bag" in output


def test_balanced_data_without_groups_is_told_how_to_give_them(check):
    arrays = clinic_arrays(common=4)
    np.savez("north.npz", x=arrays["x"], y=arrays["y"])
    output = check([Path("north.npz")], "data.test=north.npz")
    assert "It has no groups" in output
    assert "24 of the 24 images of data.test are among the training images" in output
    assert "imbalanced" not in output
    assert "Advice:" not in output


def test_the_images_that_it_names_are_those_that_a_client_with_a_holdout_sends(check):
    site = write_clinic("north.npz")
    rows = re.search(r"numbers (.*), counting", check([site], HOLDOUT))[1].split(", ")
    changes = {"federation.clients": 1, "federation.rounds": 1, "evaluation.holdout": 0.25}
    scored = {"scoring.evidence": "samples", "audition.epochs": 1, "scoring.gant.steps": 1}
    with coordinator(CLINIC | changes | scored) as served:
        take_part(served.address, data=site, share_samples=True)
    evidence = served.folder.store.load().clients["north"].evidence
    sent = load_file(served.folder.blobs.path(evidence))["x"].numpy()
    assert {clinic_arrays()["x"][int(row)].tobytes() for row in rows} == {x.tobytes() for x in sent}


def test_the_rehearsal_trains_with_the_class_weights(check):
    sites, model = [write_clinic("north.npz")], "support.models:linear"
    assert "likely to diverge" not in check(sites, model=model)
    assert "likely to diverge" in check(sites, "training.class_weights={bag: 3000}", model=model)


def test_it_takes_validation_data():
    table = write_clinic_table("north.csv", marks=("train", "train", "train", "val"))
    output = fedgant("check", "--set", SHAPE, "--data", table, "--validation", table)
    assert re.search(r"All images +63 \(21\) +21 \(7\)", output)
    assert "does on its held-out images" in output


def test_a_class_with_one_patient_is_said_to_go_untested(check):
    assert "It holds out no image of trouser" in check([write_clinic("a.npz", rare=1)], HOLDOUT)


def test_too_few_groups_get_a_warning_and_are_refused_only_with_a_holdout(check):
    sites = [write_clinic("north.npz", common=1, rare=1, views=8)]
    assert "of north.npz are in 2 groups" in check(sites)
    with pytest.raises(InputError, match="give their column another name"):
        check(sites, HOLDOUT)


def test_multi_label_data_is_counted_split_and_tried(check):
    arrays = clinic_arrays(common=36)
    findings = np.stack([np.arange(120) % 2, arrays["y"] == "trouser"], 1).astype(int)
    np.savez("north.npz", **arrays | {"y": findings})
    settings = "data.task=multi-label", "data.classes=[odd, rare]", HOLDOUT
    output = check([Path("north.npz")], *settings, "training.class_weights=balanced")
    assert "rare 9 (3) 3 (1)" in output
    trained = int(re.search(r"All images (\d+)", output)[1])
    assert f"the class weights are {(trained - 9) / 9:.3g} for rare" in output
    assert "a model that finds nothing gets 70.0%" in output
    assert "Audition" not in output
    assert "No data was tried" in check([], *settings)
