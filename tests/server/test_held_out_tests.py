"""The coordinator's side of testing at the sites, over a real socket with hand-made sums."""

import json
from hashlib import sha256

import pytest
import torch

from fedgant.common.evaluation.sums import Sums
from support.commands import eventually
from support.wire import coordinator


def sums(right, images=10):
    """Of a model that answers `right` of the images rightly. All are of the first class."""
    answers = torch.tensor([0] * right + [1] * (images - right))
    logits = torch.nn.functional.one_hot(answers, 3).float()
    return Sums.of(logits, torch.zeros(images, dtype=torch.long), None).encode()


def train(clients, number):
    for client in clients:
        task = client.await_task("TRAIN", number)
        assert client.push(task, client.filled(task, 1e-3)) == "ACCEPTED"


def answer(client, number, content, final=False):
    task = client.await_task("EVALUATE", number, final)
    assert client.submit_sums(task, content) == "ACCEPTED"
    return task


def report_of(served):
    eventually(lambda: served.status().phase == "done")
    return json.loads(served.folder.report.read_text())


def test_the_best_round_is_tested_again_and_is_the_result():
    changes = {"evaluation.keep": "best", "federation.rounds": 9, "federation.patience": 2}
    with coordinator(changes) as served:
        a, b = served.seat("a", evaluates=True), served.seat("b", evaluates=True)
        models = {}
        for number, (of_a, of_b) in enumerate([(5, 10), (9, 21), (10, 15), (1, 28)], 1):
            train([a, b], number)
            models[number] = answer(a, number, sums(of_a)).model
            status = served.status()
            assert status.rounds[-1].state == "aggregating"
            assert status.waiting_for == f"b to test the model of round {number}"
            answer(b, number, sums(of_b, 30))
        final = answer(a, 2, sums(9), final=True)
        assert final.model == models[2]
        assert b.pull(final)
        answer(b, 2, sums(21, 30), final=True)
        report, status = report_of(served), served.status()
        assert a.await_task("COLLECT").model == models[2]
    assert (
        sha256(served.folder.model.read_bytes()).hexdigest() == report["model_sha256"] == models[2]
    )
    assert [r["held_out"] for r in report["rounds"]] == [15 / 40, 30 / 40, 25 / 40, 29 / 40]
    assert dict(status.rounds[1].held_out_by_site) == {"a": 0.9, "b": 0.7}
    assert (status.kept_round, [client.joint for client in status.clients]) == (2, [0.9, 0.7])
    evaluation = report["evaluation"]
    assert (evaluation["round"], evaluation["pooled"]["confusion"][0]) == (2, [30, 10, 0])
    assert evaluation["sites"]["b"]["joint"]["images"] == 30
    assert evaluation["sites"]["b"]["alone"] is None
    assert "a little optimistic" in evaluation["notes"][0]
    assert "its accuracy had not improved for 2 rounds" in report["notes"][0]


def test_a_round_does_not_win_because_the_hard_site_missed_it():
    with coordinator({"evaluation.keep": "best"}) as served:
        a, b = served.seat("a", evaluates=True), served.seat("b", evaluates=True)
        train([a, b], 1)
        answer(a, 1, sums(9))
        answer(b, 1, sums(3))
        train([a, b], 2)
        answer(a, 2, sums(8))
        task = b.await_task("EVALUATE", 2)
        assert b.submit_sums(task, b"nonsense").startswith("REJECTED")
        answer(a, 1, sums(9), final=True)
        task = b.await_task("EVALUATE", 1, final=True)
        assert b.submit_sums(task, sums(3), gain_interval=[0.5, 0.1]).startswith("REJECTED")
        report, status = report_of(served), served.status()
    assert [r["held_out"] for r in report["rounds"]] == [0.6, 0.8]
    # The test that b made of the same model in its round stands in.
    assert (report["evaluation"]["round"], report["evaluation"]["pooled"]["accuracy"]) == (1, 0.6)
    assert any(
        "For b, the test of this model in round 1" in n for n in report["evaluation"]["notes"]
    )
    assert [(push.name, push.round) for push in status.ignored] == [("b", 2), ("b", 1)]


def test_sums_count_once_and_only_when_asked_for():
    with coordinator({"federation.rounds": 1, "federation.clients": 3}) as served:
        a, b = served.seat("a", evaluates=True), served.seat("b", evaluates=True)
        c = served.seat("c")
        assert a.submit_sums(a.await_task("TRAIN", 1), sums(1)).startswith("STALE")
        train([a, b, c], 1)
        task = answer(a, 1, sums(5))
        assert a.submit_sums(task, sums(10)) == "DUPLICATE"
        assert c.submit_sums(task, sums(10)).startswith("REJECTED")
        assert b.submit_sums(task, sums(10), final=True).startswith("STALE")
        assert b.submit_sums(task, sums(10), size=1 << 40).startswith("REJECTED")
        answer(a, 1, sums(5), final=True)
        b.submit_sums(b.await_task("EVALUATE", 1, final=True), b"")
        evaluation = report_of(served)["evaluation"]
    assert evaluation["pooled"]["accuracy"] == 0.5
    assert evaluation["sites"]["b"]["joint"] is None
    assert "lack b, from whom the final model has no test" in evaluation["notes"][0]
    assert "lack c, who held no images out" in evaluation["notes"][1]


def test_a_damaged_file_of_sums_costs_that_test_alone():
    with coordinator({"federation.rounds": 1}) as served:
        a, b = served.seat("a", evaluates=True), served.seat("b", evaluates=True)
        train([a, b], 1)
        answer(a, 1, sums(2))
        served.folder.blobs.path(sha256(sums(2)).hexdigest()).write_bytes(b"rot")
        answer(b, 1, sums(6))
        answer(a, 1, sums(2), final=True)
        answer(b, 1, sums(6), final=True)
        report = report_of(served)
    assert (report["rounds"][0]["held_out"], report["evaluation"]["pooled"]["accuracy"]) == (
        0.6,
        0.4,
    )
    assert "a test by a is lost" in served.folder.log.read_text()


@pytest.mark.parametrize(
    ("task", "weights"), [("single-label", [0.625, 2.5, 1]), ("multi-label", [0.25, 4, 1])]
)
def test_balanced_weights_wait_for_every_count_and_pool_them(task, weights):
    with coordinator({"training.class_weights": "balanced", "data.task": task}) as served:
        a, b = served.seat("a", 60), served.seat("b", 40)
        a.await_task("COUNT")
        assert a.submit_histogram([60, 0, 0]) == "ACCEPTED"
        a.await_task("WAIT")
        assert served.status().waiting_for == "b to send class counts"
        assert b.submit_histogram([41, 0, 0]).startswith("REJECTED")
        assert b.submit_histogram([20, 20, 0]) == "ACCEPTED"
        assert a.await_task("TRAIN", 1).class_weights == weights
