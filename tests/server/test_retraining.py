"""Retraining over a real socket, with diffs whose averages can be worked out by hand."""

import json
import math

import grpc
import pytest
import torch
from safetensors.torch import load_file

from fedgant.common.evaluation.fold_reports import FoldReport
from fedgant.common.evaluation.sums import Sums
from fedgant.common.files import sha256
from fedgant.common.privacy.noisy_counts import ROUNDING, Noisy
from fedgant.common.privacy.noisy_reports import Bands, NoisyReport, noisy_leads, report_deviation
from fedgant.common.tensors import bundles
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.audit.verify import verify_arithmetic
from fedgant.server.stop_requests import request_stop
from support.commands import eventually
from support.wire import code_of, coordinator

SETTINGS = {
    "model": "support.models:linear",
    "federation.clients": 3,
    "federation.rounds": 2,
    "federation.max_weight": 1,
    "scoring.method": "retraining",
    "scoring.folds": 1,
}
SAMPLES, STEP, SOLO = {"a": 10, "b": 30, "c": 40}, {"a": 1, "b": 2, "c": 4}, 100
LABELS = torch.arange(3).repeat(20)


def send_solo(client, name):
    task = client.await_task("SOLO")
    assert client.answer(task, client.filled(task, SOLO * STEP[name])) == "ACCEPTED"


def like_training(weights):
    """Of rank one, since noise would count as a faked round."""
    return 1e-3 * torch.randn(*weights.shape[:-1], 1) * torch.randn(weights.shape[-1])


def play_round(clients, number):
    for name, client in clients.items():
        task = client.await_task("TRAIN", number)
        diff = {key: like_training(t) for key, t in client.pull(task).items()}
        assert client.push(task, diff) == "ACCEPTED", name


def through_the_rounds(served, names="abc"):
    clients = {name: served.seat(name, SAMPLES[name]) for name in names}
    for name, client in clients.items():
        send_solo(client, name)
    for number in (1, 2):
        play_round(clients, number)
    return clients


def retrain(clients, number):
    for name, client in clients.items():
        task = client.await_task("RETRAIN", number)
        assert client.answer(task, client.filled(task, STEP[name])) == "ACCEPTED"


def report_on(task):
    logits = [torch.eye(3)[LABELS]] * len(task.slots)
    return FoldReport.of(logits, LABELS, None, "balanced-accuracy", 0).encode()


def moved(served, client, task):
    """How far each of the task's models is from the starting one, by its coalition's clients."""
    start, pulled = client.pull(pb.Task(model=task.start)), client.pull(task)
    slots, key = served.folder.store.load().open_bundle.slots, min(start)
    assert pulled.keys() == bundles.names_in(task.slots, start.keys())
    return {
        "".join(sorted(slots[slot])): round(float((pulled[f"{slot}/{key}"] - start[key]).mean()), 3)
        for slot in task.slots
    }


def finish(served, clients):
    """Answers whatever is asked, and gives the verified report."""
    while not served.folder.store.load().scores:
        for name, client in clients.items():
            request = pb.NextTaskRequest(ticket=client.ticket)
            task = client.stub.NextTask(request).task
            if task.kind == pb.Task.RETRAIN:
                client.answer(task, client.filled(task, STEP[name]))
            elif task.kind == pb.Task.TEST:
                client.answer(task, report_on(task))
    return verify_arithmetic(served.folder).report


def flags_of(report):
    return {client.name: {flag.code for flag in client.flag_codes} for client in report.clients}


def test_each_coalition_is_averaged_among_its_own_clients():
    with coordinator(SETTINGS) as served:
        clients = through_the_rounds(served)
        task = clients["a"].await_task("RETRAIN", 1)
        assert served.folder.model.exists()
        assert moved(served, clients["a"], task) == {"ab": 0, "ac": 0, "abc": 0}
        assert "retrain coalitions in fold 1 of 1, round 1" in served.status().waiting_for
        retrain(clients, 1)
        retrain(clients, 2)
        task = clients["b"].await_task("TEST")
        # Two rounds of, for one, (10 * 1 + 30 * 2) / 40.
        together = {"ab": 3.5, "ac": 6.8, "bc": 6.286, "abc": 5.75}
        assert moved(served, clients["b"], task) == {"": 0, "a": 100, "b": 200, "c": 400} | together
        progress = served.status().progress
        assert (progress.done, progress.total) == (5, 8)
        report = finish(served, clients)
    assert report.value_together == 1
    assert len(list(served.folder.blobs.path("").parent.iterdir())) < 16


def test_an_owners_clients_are_never_apart():
    with coordinator(SETTINGS | {"scoring.owners": {"trust": ["a", "c"]}}) as served:
        clients = through_the_rounds(served)
        retrain(clients, 1)
        retrain(clients, 2)
        task = clients["a"].await_task("TEST")
        assert moved(served, clients["a"], task) == {"": 0, "b": 200, "ac": 6.8, "abc": 5.75}


def test_a_bundle_holds_no_more_models_than_fit(monkeypatch):
    monkeypatch.setattr(bundles, "_MOST_MODELS", 3)
    with coordinator(SETTINGS | {"scoring.folds": 2}) as served:
        clients = {name: served.seat(name, SAMPLES[name]) for name in "abc"}
        for name, client in clients.items():
            send_solo(client, name)
            send_solo(client, name)
        for number in (1, 2):
            play_round(clients, number)
        finish(served, clients)
    tested = served.folder.store.load().retraining.tested
    assert [(b.fold, len(b.coalitions)) for b in tested] == [
        (f, n) for f in (0, 1) for n in (3, 3, 2)
    ]
    assert sorted(mask for bundle in tested for mask in bundle.coalitions) == sorted(
        [*range(8)] * 2
    )


def test_the_result_does_not_wait_for_a_client_that_is_gone():
    with coordinator(SETTINGS | {"federation.round_timeout": 3}) as served:
        clients = through_the_rounds(served)
        retrain(clients, 1)
        served.stub.Leave(pb.LeaveRequest(ticket=clients.pop("c").ticket))
        retrain(clients, 2)
        task = clients["a"].await_task("TEST")
        assert moved(served, clients["a"], task) == {"": 0, "a": 100, "b": 200, "c": 400, "ab": 3.5}
        report = finish(served, clients)
    assert all(client.share is not None for client in report.clients)


def test_answers_that_cannot_count_are_told_why():
    with coordinator(SETTINGS) as served:
        a, b, c = (clients := through_the_rounds(served)).values()
        task = a.await_task("RETRAIN", 1)
        assert a.answer(pb.Task(kind="TRAIN", round=1), b"x").startswith("REJECTED it answers no")
        assert a.answer(pb.Task(kind="SOLO"), b"x") == "DUPLICATE"
        assert a.answer(pb.Task(kind="TEST", bundle=7), b"x").startswith("STALE")
        assert b.answer(task, a.filled(task, 1)).startswith("STALE")
        assert a.answer(task, a.filled(task, 1)) == "ACCEPTED"
        assert a.answer(task, b"again") == "DUPLICATE"
        own = b.await_task("RETRAIN", 1)
        assert b.answer(own, a.filled(task, 1)).startswith("REJECTED it lacks the tensor")
        own = c.await_task("RETRAIN", 1)
        assert c.answer(own, c.filled(own, torch.nan)) == "ACCEPTED"
        tests = a.await_task("TEST")
        assert moved(served, a, tests).keys() == {"", "a", "b", "c"}
        assert a.answer(task, b"late") == "DUPLICATE"
        assert code_of(lambda: a.pull(task)) == grpc.StatusCode.NOT_FOUND
        assert a.answer(tests, report_on(task)).startswith("REJECTED")
        assert any("it lacks the tensor" in push.reason for push in served.status().ignored)
        finish(served, clients)


def test_a_client_that_is_out_of_a_bundle_is_not_sent_an_empty_one():
    with coordinator(SETTINGS) as served:
        clients = through_the_rounds(served)
        task = clients["a"].await_task("RETRAIN", 1)
        assert clients["a"].answer(task, b"unusable").startswith("REJECTED")
        retrain({name: clients[name] for name in "bc"}, 1)
        later = clients["b"].await_task("RETRAIN", 2)
        assert code_of(lambda: clients["a"].pull(later)) == grpc.StatusCode.NOT_FOUND


def test_no_client_can_put_a_model_in_a_bundle_that_the_others_would_refuse():
    largest = torch.finfo(torch.float32).max
    with coordinator(SETTINGS) as served:
        a, b, c = (clients := {name: served.seat(name, SAMPLES[name]) for name in "abc"}).values()
        send_solo(a, "a")
        send_solo(b, "b")
        task = c.await_task("SOLO")
        assert c.answer(task, c.filled(task, largest)) == "ACCEPTED"
        for number in (1, 2):
            play_round(clients, number)
        retrain(clients, 1)
        retrain({"a": a, "b": b}, 2)
        task = c.await_task("RETRAIN", 2)
        assert c.answer(task, c.filled(task, largest)) == "ACCEPTED"
        assert moved(served, a, a.await_task("TEST")) == {
            "": 0,
            "a": 100,
            "b": 200,
            "c": 0,
            "ab": 3.5,
        }


def test_a_rejected_solo_model_leaves_its_client_out_of_the_scores():
    with coordinator(SETTINGS) as served:
        clients = {name: served.seat(name, SAMPLES[name]) for name in "abc"}
        task = clients["c"].await_task("SOLO")
        assert "NaN" in clients["c"].answer(task, clients["c"].filled(task, torch.nan))
        send_solo(clients["a"], "a")
        assert [client.solo for client in served.status().clients] == [
            "done",
            "pending",
            "rejected",
        ]
        assert served.status().waiting_for == "b to train alone"
        send_solo(clients["b"], "b")
        for number in (1, 2):
            play_round(clients, number)
        report = finish(served, clients)
    assert [client.share is None for client in report.clients] == [False, False, True]
    assert "solo-unusable" in flags_of(report)["c"]


def test_a_late_joiner_is_scored_for_the_rounds_that_it_was_there_for():
    with coordinator(SETTINGS | {"audition.timeout": 2}) as served:
        clients = {name: served.seat(name, SAMPLES[name]) for name in "ab"}
        for name, client in clients.items():
            send_solo(client, name)
        clients["a"].await_task("TRAIN", 1)
        late = served.seat("c", SAMPLES["c"])
        play_round(clients, 1)
        play_round(clients := clients | {"c": late}, 2)
        send_solo(late, "c")
        report = finish(served, clients)
    assert {"solo-late", "joined-late"} <= flags_of(report)["c"]
    assert not {"solo-late", "joined-late"} & flags_of(report)["a"]
    a, _, c = report.clients
    assert (a.rounds_credited, c.rounds_credited) == (2, 1)
    assert c.share == pytest.approx(a.share / 2, rel=0.05)
    assert "is cut for joining after round 1 had begun" in c.reason


def test_a_bundle_with_a_damaged_file_is_trained_again():
    with coordinator(SETTINGS) as served:
        clients = through_the_rounds(served)
        retrain({"a": clients["a"]}, 1)
        sent = served.folder.store.load().open_bundle.files["a"]
        served.folder.blobs.path(sent).write_bytes(b"damaged")
        retrain({name: clients[name] for name in "bc"}, 1)
        assert clients["a"].await_task("RETRAIN", 1).bundle == 2
        finish(served, clients)
    (bundle,) = served.folder.store.load().retraining.tested
    assert len(bundle.slots) == 8


def test_a_report_that_is_found_damaged_at_the_scoring_is_asked_for_again():
    with coordinator(SETTINGS) as served:
        clients = through_the_rounds(served)
        retrain(clients, 1)
        retrain(clients, 2)
        task = clients["a"].await_task("TEST")
        own = FoldReport.of([torch.eye(3)] * 8, torch.arange(3), None, "balanced-accuracy", 0)
        assert clients["a"].answer(task, own.encode()) == "ACCEPTED"
        served.folder.blobs.path(sha256(own.encode())).unlink()
        assert all(client.share for client in finish(served, clients).clients)
    assert [bundle.number for bundle in served.folder.store.load().retraining.tested] == [2]


def test_a_kept_model_that_is_damaged_comes_from_the_one_that_was_handed_out():
    with coordinator(SETTINGS | {"evaluation.keep": "best"}) as served:
        clients = {name: served.seat(name, SAMPLES[name], name == "a") for name in "abc"}
        for name, client in clients.items():
            send_solo(client, name)
        a, right = clients["a"], Sums.of(torch.eye(3), torch.arange(3), None).encode()
        play_round(clients, 1)
        a.submit_sums(a.await_task("EVALUATE", 1), right)
        play_round(clients, 2)
        wrong = Sums.of(-torch.eye(3), torch.arange(3), None).encode()
        a.submit_sums(a.await_task("EVALUATE", 2), wrong)
        a.submit_sums(kept := a.await_task("EVALUATE", 1, final=True), right)
        a.await_task("RETRAIN", 1)
        served.folder.blobs.path(kept.model).write_bytes(b"damaged")
        retrain(clients, 1)
        retrain(clients, 2)
        assert finish(served, clients).model_sha256 == kept.model


def test_the_operator_can_end_it_once_something_is_measured():
    with coordinator(SETTINGS | {"scoring.folds": 2}) as served:
        clients = {name: served.seat(name, SAMPLES[name]) for name in "abc"}
        for name in [*clients] * 2:
            send_solo(clients[name], name)
        for number in (1, 2):
            play_round(clients, number)
        retrain(clients, 1)
        assert not request_stop(served.folder, at_once=True).retraining.is_over
        retrain(clients, 2)
        for client in clients.values():
            client.answer(task := client.await_task("TEST"), report_on(task))
        assert clients["a"].await_task("RETRAIN", 1).fold == 1
        request_stop(served.folder, at_once=True)
        eventually(lambda: served.status().phase == "done")
    report = json.loads(served.folder.report.read_text())
    assert "retraining-cut-short" in {note["code"] for note in report["note_codes"]}
    assert verify_arithmetic(served.folder).report.clients[0].share


def test_a_client_that_copies_the_joint_model_is_not_paid():
    with coordinator(SETTINGS) as served:
        clients = through_the_rounds(served)
        for number in (1, 2):
            task = clients["c"].await_task("RETRAIN", number)
            joint = load_file(served.folder.model)
            start = clients["c"].pull(pb.Task(model=task.start))
            sent = {f"{s}/{key}": joint[key] - start[key] for s in task.slots for key in start}
            assert clients["c"].answer(task, sent) == "ACCEPTED"
            retrain({name: clients[name] for name in "ab"}, number)
        report = finish(served, clients)
    a, b, c = report.clients
    assert (a.share, b.share, c.share) == (pytest.approx(0.5), pytest.approx(0.5), 0)
    assert [name for name, codes in flags_of(report).items() if "copied-model" in codes] == ["c"]
    assert "held more of the joint model" in c.flags[0]
    assert "is cut to nothing for copying" in c.reason
    assert report.value_together is None


def test_a_private_run_averages_the_solo_models_and_asks_the_same_again(monkeypatch):
    monkeypatch.setattr(bundles, "_MOST_MODELS", 3)
    with coordinator(SETTINGS | {"privacy.epsilon": 3}) as served:
        clients = {name: served.seat(name, SAMPLES[name]) for name in "abc"}
        for client in clients.values():
            client.await_task("COUNT")
            assert client.submit_histogram([200, 100, 100]) == "ACCEPTED"
        for name, client in clients.items():
            assert not client.await_task("SOLO").class_weights
            send_solo(client, name)
        for number in (1, 2):
            play_round(clients, number)
        deviation = report_deviation(served.folder.store.load().charter.plan)

        def answer(name):
            task = clients[name].await_task("TEST")
            bands, labels = Bands.of(task.class_weights), LABELS.repeat(20)
            logits = [torch.eye(3)[labels]] * len(task.slots)
            report = NoisyReport(
                totals=Noisy(counts=(400, 400, 400), deviation=math.hypot(deviation, ROUNDING)),
                leads=noisy_leads(logits, labels, bands, deviation),
            )
            models = moved(served, clients[name], task)
            assert clients[name].answer(task, report.encode()) == "ACCEPTED"
            return task, models

        (first, models), *_ = map(answer, "abc")
        assert first.class_weights == pytest.approx([2 / 3, 4 / 3, 4 / 3])
        lost = served.folder.store.load().retraining.bundles[0].files["a"]
        served.folder.blobs.path(lost).write_bytes(b"damaged")
        (_, others), *_ = map(answer, "abc")
        # For all, (10 * 100 + 30 * 200 + 40 * 400) / 80.
        assert models | others == {"": 0, "a": 100, "b": 200, "c": 400, "abc": 287.5}
        # A client answers only the very same question again.
        again, _ = answer("a")
        assert (again.bundle, again.model, again.slots) == (3, first.model, first.slots)
        answer("b")
        assert "has spent" in clients["c"].answer(clients["c"].await_task("TEST"), b"")
        eventually(lambda: served.folder.store.load().scores)
        report = verify_arithmetic(served.folder).report
    assert all(client.share is not None for client in report.clients)
