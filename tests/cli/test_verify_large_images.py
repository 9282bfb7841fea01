"""A result on large images is verified by its own method, which need not be today's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from fedgant.cli.verify import verify_folder
from fedgant.server.report import record
from fedgant.server.scoring import evaluate
from fedgant.server.scoring.gant import test_set, train
from fedgant.server.scoring.methods import METHODS
from support.clients import take_part
from support.datasets import write_folder
from support.wire import coordinator

SETTINGS = {
    "data.shape": [1, 65, 65],
    "training.freeze": "backbone",
    "federation.clients": 1,
    "audition.epochs": 1,
    "scoring.evidence": "samples",
    "scoring.gant.steps": 1,
}


@pytest.mark.parametrize("keeps_features", [False, True])
def test_the_generator_is_trained_again_as_its_method_did(keeps_features, monkeypatch):
    assert (METHODS[5].crops_a_step, METHODS[5].keeps_features) == (8, False)
    method = max(METHODS) + 1
    monkeypatch.setitem(
        METHODS, method, replace(METHODS[method - 1], crops_a_step=3, keeps_features=keeps_features)
    )
    sizes, feedback = [], train.joint_feedback

    def watched(joint, fake, *rest):
        sizes.append((len(fake), joint.cut is not None))
        return feedback(joint, fake, *rest)

    monkeypatch.setattr(train, "joint_feedback", watched)
    monkeypatch.setattr(test_set, "_LARGE_IMAGES", 1)
    with pytest.MonkeyPatch.context() as other:
        other.setattr(record, "CURRENT_METHOD", method)
        other.setattr(evaluate, "train_generator", partial(train.train_generator, method=method))
        with coordinator(SETTINGS) as served:
            take_part(served.address, data=write_folder("a", bag=8, trouser=8), share_samples=True)
    verify_folder(Path("run"), [], None)
    assert sizes == [(3, True), (3, keeps_features)]
