"""`fedgant run` on data with groups and held-out images."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

from fedgant import api
from fedgant.common.config.loader import load_settings
from fedgant.server.startup.preparation import create_or_resume, prepare
from fedgant.server.storage.folders import RunFolder
from support.clinics import CLINIC, write_clinic
from support.commands import await_output, fedgant, flags

PLAIN = CLINIC | {"scoring.evidence": "none", "federation.rounds": 1}


def test_a_resume_notices_other_validation_data(launch):
    write_clinic("north.npz")
    for name in ("held.npz", "moved.npz"):
        write_clinic(name, common=4, rare=2, skip=100)
    command = ["run", "--data=north.npz", "--out=run", *flags(PLAIN | {"federation.rounds": 9999})]
    await_output(run := launch(*command, "--validation=held.npz"), "north joined with 84 images")
    os.killpg(run.pid, signal.SIGINT)
    run.finish(code=1)
    assert "--validation" in fedgant(*command, code=2)
    assert "moved.npz" in fedgant(*command, "--validation=moved.npz", code=2)
    write_clinic("held.npz", common=4, rare=1, skip=100)
    assert "north.npz or held.npz has changed" in fedgant(*command, "--validation=held.npz", code=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data=north.npz", "--validation=north.npz"], "84 of the 84 training images"),
        (["--data=north.npz", "--data=one.npz", "--validation=a"], "1 --validation for 2 --data"),
        (["--data=north.npz", "--validation=nowhere"], "There is no data at"),
        (["--data=one.npz", "--set=evaluation.holdout=0.2"], "all of one patient"),
    ],
)
def test_a_split_that_cannot_be_made_leaves_no_run(arguments, message):
    write_clinic("north.npz")
    write_clinic("one.npz", common=1, rare=0, views=12)
    assert message in fedgant("run", *flags(PLAIN), *arguments, code=2)
    assert not Path("runs").exists()


def test_python_gives_validation_data_by_name():
    data = {"a": write_clinic("a.npz"), "b": write_clinic("b.npz", skip=80)}
    held = write_clinic("held.npz", common=2, rare=1, skip=160)
    with pytest.raises(api.InputError, match="names 'c', which is no client"):
        api.run(None, PLAIN, data=data, validation={"c": held})
    result = api.run(None, PLAIN | {"evaluation.holdout": 0.25}, data=data, validation={"b": held})
    assert [client.samples for client in result.report.clients] == [63, 84]


def test_a_run_that_began_by_splitting_groups_resumes_with_its_shards():
    changes = PLAIN | {"data.train": "all.npz", "federation.clients": 3}
    write_clinic("all.npz", common=3, rare=2, views=9)
    settings, folder = load_settings(None, defaults=changes), RunFolder(Path("runs/old"))
    with folder.claimed():
        begun = prepare(settings, [], torch.device("cpu"), whole_groups=False)
        create_or_resume(folder, settings, [], begun)
    assert "keeps the shards that it began with" in fedgant("run", *flags(changes))
    assert [c["samples"] for c in json.loads(folder.report.read_text())["clients"]] == [15] * 3
