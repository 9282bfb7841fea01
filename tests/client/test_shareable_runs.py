"""--shareable with a real client and coordinator: which images leave, and which never do."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedgant import api
from fedgant.cli.check.command import CheckOptions, run_check
from fedgant.cli.verify import verify_folder
from fedgant.client.connection import Connection
from fedgant.client.resending import Resender
from fedgant.client.training.trainer import Trainer
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import sha256
from fedgant.server.scoring.gant import train
from support.clients import take_part
from support.clinics import CLINIC, clinic_arrays, write_clinic
from support.commands import fedgant
from support.impostor import Impostor
from support.wire import coordinator

MODEL = "support.models:linear"
SCORED = CLINIC | {
    "model": MODEL,
    "federation.clients": 1,
    "federation.rounds": 1,
    "scoring.evidence": "samples",
    "scoring.gant.steps": 1,
    "audition.epochs": 1,
}
"""A clinic's 84 images make a batch of 10."""


def patients(*numbers):
    Path("consent.txt").write_text("\n".join(f"secret-0-{number}" for number in numbers))
    return Path("consent.txt")


def patients_in(x):
    """Of the clinic with no `skip`."""
    own = torch.tensor(clinic_arrays()["x"])
    return {int((own == image).flatten(1).all(1).nonzero()) // 3 for image in x}


def batch_of(served, name="north"):
    return load_file(served.folder.blobs.path(served.folder.store.load().clients[name].evidence))


@pytest.mark.parametrize(("evidence", "consented", "sent"), [("samples", 2, 6), ("any", 7, 10)])
def test_only_listed_images_leave_and_check_foresees_them(evidence, consented, sent, capsys):
    site, consent = write_clinic("north.npz"), patients(*range(consented - 1), 25)
    settings = SCORED | {"scoring.evidence": evidence}
    with coordinator(settings) as served:
        api.join(str(served.address), data=site, shareable=consent, model=MODEL, state="state")
    batch, said = batch_of(served), capsys.readouterr()
    assert len(batch["y"]) == sent
    assert {25} < patients_in(batch["x"]) <= {*range(consented - 1), 25}
    assert f"{3 * consented} of this client's 84 training images are" in said.out + said.err
    assert f"- {sent} of this client's images" in said.out + said.err
    verify_folder(served.folder.path, [Path("state")], MODEL)

    assignments = [f"{key}={value}" for key, value in settings.items()]
    options = CheckOptions(None, assignments, [site], None, "cpu", None, None, shareable=[consent])
    run_check(options)
    own = clinic_arrays()["x"]
    rows = [row for row in range(84) if (own[row] == batch["x"][:, 0].numpy()).all((1, 2)).any()]
    assert f"numbers {', '.join(map(str, rows))}, counting" in capsys.readouterr().out


def test_a_restart_sends_no_image_that_has_lost_its_consent(monkeypatch):
    def audition(trainer, *_):
        auditioned.append(patients_in(trainer.data.x[trainer.split_for_audition()[1], 0]))
        copies.append(resenders[-1]._evidence(trainer.sent_samples or ""))
        raise FedgantError("killed")

    def restart(*consented):
        said = []
        with pytest.raises(FedgantError, match="killed"):
            take_part(served.address, said, data=site, model=MODEL, shareable=patients(*consented))
        return "\n".join(said)

    auditioned, copies, resenders, uploads = [], [], [], []
    site, build, submit = write_clinic("north.npz"), Resender.__init__, Connection.submit_samples
    monkeypatch.setattr(Resender, "__init__", lambda *a: resenders.append(a[0]) or build(*a))
    monkeypatch.setattr(Connection, "submit_samples", lambda *a: uploads.append(a[1]) or submit(*a))
    with coordinator(SCORED) as served:
        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "audition", audition)
            restart(1, 2)
            restart(1, 2, 3, 4, 5)
            assert "no longer shareable" in restart(2, 3)
        take_part(served.address, data=site, model=MODEL, shareable=patients(2, 3))
    digest = served.folder.store.load().clients["north"].evidence
    assert [*map(sha256, uploads)] == [digest, digest]
    assert (sha256(copies[1]), copies[2]) == (digest, b"")
    assert auditioned == [{*range(28)} - {1, 2}] * 3
    verify_folder(served.folder.path, [Path("state")], None)


def test_a_small_batch_does_not_lower_the_say_of_a_full_one(monkeypatch):
    found, drafts = [], train._drafts_from
    monkeypatch.setattr(train.losses, "sample_weights", lambda *_: 1)
    monkeypatch.setattr(train, "_drafts_from", lambda *a: found.append(a[1]) or drafts(*a))
    with coordinator(SCORED | {"federation.clients": 3}) as served, ThreadPoolExecutor() as pool:
        for place, name in enumerate("abc"):
            site = write_clinic(f"{name}.npz", skip=72 * place)
            np.savez(f"{name}-ok.npz", x=np.load(site)["x"][: 84 if name == "a" else 1])
            options = {"model": MODEL, "state": Path(name), "shareable": Path(f"{name}-ok.npz")}
            pool.submit(take_part, served.address, data=site, **options)
    assert found[0].tolist() == [1] * 12


def test_a_list_that_matches_nothing_stops_the_client_before_it_joins():
    site = write_clinic("north.npz")
    with coordinator(SCORED) as served:
        with pytest.raises(InputError, match="names no training image"):
            take_part(served.address, data=site, model=MODEL, shareable=patients(99))
        assert not served.status().clients
        output = fedgant("join", served.address, "--data", site, "--shareable=absent.txt", code=2)
        assert "There is nothing at" in output
        with pytest.raises(InputError, match="--shareable goes with --data"):
            take_part(served.address, shareable=patients(1))


def test_an_older_coordinator_is_not_sent_a_batch_that_it_would_reject():
    images = {"classes": ["bag", "trouser"], "shape": [1, 28, 28]}
    with (
        Impostor({"evidence": "samples", "images": images}).listening() as address,
        pytest.raises(InputError, match="too old to take fewer than the 10"),
    ):
        take_part(address, data=write_clinic("north.npz"), shareable=patients(1))


@pytest.mark.parametrize("changes", [{"privacy.epsilon": 3}, {"scoring.evidence": "private"}])
def test_consent_sends_no_image_where_the_run_takes_none(changes):
    with coordinator(SCORED | {"scoring.evidence": "any"} | changes) as served:
        site = write_clinic("north.npz")
        said = take_part(served.address, data=site, model=MODEL, shareable=patients(1))
    assert "No image is sent in this run" in said
    assert batch_of(served).keys() == {"sums", "counts"}
