"""A real client's sample batch, and the report's warning about what the batches hold."""

import pytest
import torch
from safetensors.torch import load_file

from fedgant.client import evidence
from fedgant.client.training.trainer import Trainer
from fedgant.common.data.sample_batch import by_label_mix
from fedgant.common.documents.report import read_report
from fedgant.common.errors import FedgantError
from support.clients import take_part
from support.clinics import CLINIC, write_clinic
from support.wire import coordinator

SCORED = CLINIC | {
    "federation.clients": 1,
    "federation.rounds": 1,
    "scoring.evidence": "samples",
    "audition.epochs": 1,
}


@pytest.fixture
def auditioned(monkeypatch):
    """The data of each audition, with the rows that it trained on."""
    found, train = [], Trainer._train

    def spy(self, label, number, base, rows, *rest):
        found.extend([(self.data, rows)] * (label == "Audition"))
        return train(self, label, number, base, rows, *rest)

    monkeypatch.setattr(Trainer, "_train", spy)
    return found


def shared_and_trained(served, data, rows):
    (client,) = served.folder.store.load().clients.values()
    x = load_file(served.folder.blobs.path(client.evidence))["x"]
    is_shared = (data.x[:, None] == x).flatten(2).all(2).any(1)
    return set(data.groups[is_shared].tolist()), set(data.groups[rows].tolist())


def test_no_shared_patient_is_in_the_audition_and_the_report_counts_them(auditioned):
    with coordinator(SCORED) as served:
        take_part(served.address, data=write_clinic("a.npz", common=50, rare=6), share_samples=True)
    shared, trained = shared_and_trained(served, *auditioned[0])
    assert (len(shared), len(trained), shared & trained) == (14, 42, set())
    (note,) = [note for note in read_report(served.folder.path).notes if "rests on" in note]
    assert "few shared images for trouser (5 images of 2 patients)." in note


def test_a_batch_that_an_earlier_release_sent_stays_the_batch(auditioned, monkeypatch):
    def as_released(data, count, seed):
        return by_label_mix(data, seed).split([count, len(data) - count])

    site = write_clinic("a.npz")
    with coordinator(SCORED) as served:
        with monkeypatch.context() as earlier:
            earlier.setattr(evidence, "choose_batch", as_released)
            earlier.setattr(Trainer, "audition", lambda *_: torch.zeros(1)[2])
            with pytest.raises(FedgantError, match="Training failed"):
                take_part(served.address, data=site, share_samples=True)
        take_part(served.address, data=site, share_samples=True)
    shared, trained = shared_and_trained(served, *auditioned[0])
    assert shared.isdisjoint(trained)


def test_a_site_with_one_patient_takes_part_with_a_warning(auditioned):
    site = write_clinic("a.npz", common=1, rare=0, views=16)
    with coordinator(SCORED) as served:
        said = take_part(served.address, data=site, share_samples=True)
    assert len(auditioned[0][1]) == 14
    assert "are in 1 group" in said
