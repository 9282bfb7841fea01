from pathlib import Path

import torch

from fedgant.common.tensors import encode
from fedgant.server.logic import events
from fedgant.server.scoring.dossiers import collect_dossiers
from fedgant.server.storage.blobs import Blobs
from support.states import after, auditioned, closed, joined, new_run, opened, pushed

LEVEL = (0.1,) * 50


def dossier(*happenings):
    blobs = Blobs(Path())
    blobs.path("a-samples").write_bytes(encode({"x": torch.zeros(1), "y": torch.zeros(1)}))
    for name, value in {"m0": 100, "m1": 200, "a0": 1, "a1": 2, "a2": 3}.items():
        blobs.path(name).write_bytes(encode({"w": torch.tensor(float(value))}))
    return collect_dossiers(after(new_run("samples"), joined("a"), *happenings), blobs)[0]


def test_both_local_models_are_a_diff_on_its_own_base():
    first, second = (opened("a"), pushed("a", 1), *closed("m1")), (opened("a"), pushed("a", 2))
    found = dossier(*auditioned("a", LEVEL), *first, *second, *closed("m2"))
    assert found.evidence.audition_model()["w"] == 101
    assert found.evidence.last_round_model()["w"] == 203
    assert (found.rounds_picked, found.rounds_credited, found.flags) == (2, 2, ())


def test_missing_and_zero_diffs_are_not_credited():
    zero = (opened("a"), pushed("a", 1, norm=0), *closed("m1"))
    found = dossier(*auditioned("a", LEVEL), *zero, opened("a"), *closed("m2"))
    assert (found.rounds_picked, found.rounds_credited) == (2, 0)
    assert found.flags[0].startswith("Credited for 0 of the 2 rounds")


def test_an_audition_that_did_not_near_convergence_is_flagged():
    (flag,) = dossier(*auditioned("a", (1.0, 0.7, 0.4))).flags
    assert flag.startswith("Its audition did not near convergence in 3 epochs")


def test_an_auto_audition_that_ran_out_of_epochs_while_improving_is_flagged():
    # The last window of 22 epochs gains 2% of the whole.
    slowing = tuple(2.3 * 0.993**epoch for epoch in range(440))
    (flag,) = dossier(*auditioned("a", slowing)).flags
    assert flag.startswith("Its audition did not near convergence in 440 epochs")


def test_a_capped_count_is_flagged():
    found = dossier(*auditioned("a", LEVEL), joined("b", samples=10), joined("c", samples=8))
    (flag,) = found.flags
    assert flag.startswith("Its 80 images weighed as 50 in FedAvg")


def test_a_rejected_audition_is_not_scored():
    found = dossier(events.DiffRejected(name="a", round=events.AUDITION, reason="it is NaN"))
    assert found.evidence is None
    assert found.flags == ("Not scored: its audition was rejected, because it is NaN.",)
