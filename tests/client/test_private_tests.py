"""Whatever a coordinator asks, a private client answers only the tests that its plan pays for."""

from pathlib import Path

import pytest
import torch

from fedgant.client.options import ClientOptions
from fedgant.client.privacy_record import RunBudget
from fedgant.client.private_tests import PrivateTests
from fedgant.client.validation import InvalidResponseError, check_task, read_plan
from fedgant.common.data.images import Images
from fedgant.common.privacy.noisy_reports import NoisyReport
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from support.noise import private_plan

LABELS = torch.arange(30) % 3
IMAGES, LOGITS = Images(torch.zeros(30, 1, 28, 28, dtype=torch.uint8), LABELS), torch.eye(3)[LABELS]
RETRAINS = private_plan(0.1, scoring={"method": "retraining"})


def restarted(plan):
    options = ClientOptions(Destination.parse("127.0.0.1:1"))
    return PrivateTests(plan, RunBudget.of_shard(plan, options, Path(), 0))


def counts(plan, **task):
    task = pb.Task(**{"kind": "EVALUATE", "round": 1, "model": "a"} | task)
    return restarted(plan).counts(task, LOGITS, IMAGES, with_scores=True)


def report(model, models, fold=0, weights=(1, 1, 1), bundle=1):
    task = pb.Task(
        model=model, slots=range(models), fold=fold, class_weights=weights, bundle=bundle
    )
    return restarted(RETRAINS).report(task, LABELS, lambda: [LOGITS] * models)


def test_a_test_is_answered_once_and_only_if_the_plan_has_it():
    plan = private_plan(0.1)
    assert counts(plan, final=True) == counts(plan, final=True, round=2)
    with pytest.raises(InvalidResponseError, match="second test"):
        counts(plan, final=True, model="b")
    for task in ({}, {"kind": "AUDITION"}):
        with pytest.raises(InvalidResponseError, match="budget lacks"):
            counts(plan, **task)


def test_each_round_has_one_test_where_the_best_is_kept():
    plan = private_plan(0.1, evaluation={"keep": "best"})
    assert counts(plan) == counts(plan) != counts(plan, round=2)
    with pytest.raises(InvalidResponseError, match="second test"):
        counts(plan, model="b")


def test_a_fold_takes_only_so_many_models_over_all_bundles_and_restarts():
    assert RETRAINS.fold_models == 6
    first = report("a", 4)
    assert report("b", 3) == report("b", 4) == b""
    second = report("b", 2)
    assert report("c", 1) == report("c", 2) == b""
    # A bundle that was dropped comes again under another number.
    assert (report("a", 4, bundle=7), report("b", 2, bundle=8)) == (first, second)
    one, other = map(NoisyReport.model_validate_json, (first, second))
    assert (one.totals, len(other.leads.counts)) == (other.totals, 6)
    assert report("c", 7, fold=1) == b"" != report("c", 6, fold=1)


def test_other_class_weights_get_no_second_count_of_a_fold():
    assert report("a", 1)
    assert report("a", 1, weights=(1, 2, 1)) == b""


@pytest.mark.parametrize("weights", [(), (1, 1), (1, 1, -1), (1, 1, float("nan"))])
def test_a_test_needs_sound_class_weights(weights):
    task = {"kind": "TEST", "bundle": 1, "slots": [0]}
    check_task(pb.Task(**task, class_weights=(1, 2, 3)), RETRAINS, False)
    with pytest.raises(InvalidResponseError, match="class weights"):
        check_task(pb.Task(**task, class_weights=weights), RETRAINS, False)


def test_a_plan_that_retrains_must_limit_its_models():
    with pytest.raises(InvalidResponseError, match=r"privacy\.epsilon"):
        read_plan(RETRAINS.model_copy(update={"fold_models": 0}).to_wire())
