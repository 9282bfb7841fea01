"""What a client will test and weigh, against a coordinator that asks for more."""

import math
from pathlib import Path

import pytest

from fedgant.client.disclosure import Disclosure
from fedgant.client.options import ClientOptions
from fedgant.common.config.settings import Settings
from fedgant.common.errors import FedgantError
from fedgant.common.evaluation.sums import Sums
from fedgant.common.files import sha256
from fedgant.common.tensors.state_dicts import encode
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.datasets import write_folder
from support.impostor import Impostor, sound_model
from support.states import plan_for

BALANCED = {"training": {"class_weights": "balanced"}}


class Prober(Impostor):
    """Answers each test with a request to test another model in the same round."""

    def SubmitSums(self, requests, context):  # noqa: N802
        self.received.append(Sums.decode(b"".join(part.chunk.data for part in requests), 3, False))
        self.model = encode({name: 2 * tensor for name, tensor in sound_model().items()})
        self.task = pb.Task(
            kind="EVALUATE", round=1, final=self.task.final, model=sha256(self.model)
        )
        return pb.SubmitSumsResponse(verdict={"outcome": "ACCEPTED"})


@pytest.fixture
def site():
    return write_folder("site", bag=12, trouser=12)


def refusal(impostor, **options):
    with impostor.listening() as address, pytest.raises(FedgantError) as caught:
        take_part(address, **options)
    return str(caught.value)


def test_one_model_is_tested_for_a_round_even_after_a_restart(site):
    prober = Prober(plan={"holdout": 0.25}, task={"kind": "EVALUATE"})
    for _ in range(2):
        assert "a second test in round 1" in refusal(prober, data=site)
    assert len(prober.received) == 1


@pytest.mark.parametrize(
    ("plan", "task", "cause"),
    [
        ({}, {"kind": "EVALUATE"}, "no images are held out"),
        ({"holdout": 0.25}, {"kind": "EVALUATE", "round": 3}, "round 3 of 2"),
        ({}, {"kind": "COUNT"}, "class counts that the run does not need"),
        ({}, {"class_weights": [1, 1, 9]}, "class weights do not fit"),
        (BALANCED, {}, "class weights do not fit"),
        (BALANCED, {"class_weights": [1, math.nan, 1]}, "class weights do not fit"),
    ],
)
def test_a_task_outside_the_plan_is_refused(site, plan, task, cause):
    impostor = Prober(plan=plan, task=task)
    assert cause in refusal(impostor, data=site)
    assert not impostor.received


def test_a_coordinator_that_takes_no_tests_is_told_apart_before_joining(site):
    impostor = Impostor()
    impostor.metric = ""
    validation = write_folder("validation", skip=50, bag=3)
    assert "too old to take tests" in refusal(impostor, data=site, validation=validation)
    assert [file.name for file in Path("state").iterdir()] == ["sent.log"]


def test_a_site_may_withhold_its_scores_unless_the_run_is_judged_by_them(site):
    prober = Prober(plan={"holdout": 0.25}, task={"kind": "EVALUATE", "final": True})
    prober.metric = "auroc"
    assert "Leave out --withhold-scores" in refusal(prober, data=site, withhold_scores=True)
    prober.metric, lines = "f1", []
    refusal(prober, data=site, withhold_scores=True, lines=lines)
    assert not prober.received[0].has_scores
    assert "counts by score" not in " ".join(lines)


def test_a_training_step_cannot_take_part_in_a_run_with_class_weights(site):
    cause = refusal(Impostor(plan=BALANCED), data=site, training_step=lambda *_: None)
    assert "weigh the classes in the loss" in cause


@pytest.mark.parametrize("validation", [None, Path("held-out")])
def test_a_private_client_is_told_when_its_held_out_counts_undo_the_noise(validation):
    plan = plan_for(Settings(), holdout=0.2, evidence="private", epsilon=2)
    options = ClientOptions(Destination.parse("127.0.0.1:1"), data=Path("a"), validation=validation)
    told = " ".join(Disclosure(plan, options, 80).lines())
    assert "exact counts of images and patients" in told
    assert ("in spite of the noise" in told) == (validation is None)
