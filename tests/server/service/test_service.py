"""The service as any gRPC client meets it, over a real socket."""

import contextlib
import json
import time

import grpc
import pytest
import torch
from safetensors.torch import load_file

from fedgant.common.tensors.state_dicts import encode
from fedgant.proto import coordinator_pb2 as pb
from support.commands import eventually
from support.wire import code_of, coordinator

Code = grpc.StatusCode
SCORED = {"scoring.evidence": "samples"}


@pytest.fixture
def round_one():
    with coordinator({"federation.quorum": 1}) as served:
        a, b = served.seat("a"), served.seat("b")
        yield served, a, b, a.await_task("TRAIN", 1)


@pytest.mark.parametrize(
    ("spoil", "header", "reason"),
    [
        (lambda d: d.pop("0.bias"), {}, "it lacks the tensor 0.bias"),
        (lambda d: d.update(more=torch.zeros(1)), {}, "it has an unknown tensor 'more'"),
        (lambda d: d.update({"0.bias": torch.zeros(4, 4)}), {}, "0.bias is 4x4, not 16"),
        (lambda d: d.update({"0.bias": d["0.bias"].half()}), {}, "0.bias is torch.float16, not"),
        (lambda d: d["0.bias"].fill_(torch.nan), {}, "0.bias holds NaN or infinity"),
        (lambda d: d["3.weight"][0].fill_(torch.inf), {}, "3.weight holds NaN or infinity"),
        (dict, {"epoch_losses": [float("nan")]}, "its loss is NaN"),
        (dict, {"epoch_losses": []}, "it comes with no training loss"),
        (dict, {"base_accuracy": 2}, "its accuracy is not between 0 and 1"),
        (dict, {"base_model": "another"}, "it was trained from another model"),
        (dict, {"size": 1 << 40}, "it has 1,099,511,627,776 bytes, above the limit"),
    ],
)
def test_a_bad_diff_is_rejected_by_name_and_does_not_count(round_one, spoil, header, reason):
    served, a, b, task = round_one
    before, bad = a.pull(task), a.filled(task, 9)
    spoil(bad)
    assert a.push(task, bad, **header).startswith(f"REJECTED {reason}")
    assert b.push(task, b.filled(task, 1)) == "ACCEPTED"
    assert torch.equal(b.pull(b.await_task("TRAIN", 2))["0.bias"], before["0.bias"] + 1)
    first = served.status().rounds[0]
    assert (list(first.reported), first.rejected[0].name) == (["b"], "a")
    assert first.rejected[0].reason.startswith(reason)


def test_bytes_that_are_not_safetensors_are_rejected(round_one):
    _, a, _, task = round_one
    assert a.push(task, b"\x80\x04not tensors") == "REJECTED it is not a valid safetensors file"


@pytest.mark.parametrize(
    "damage",
    [
        lambda pieces: [pb.Chunk(data=pieces[0].data, crc32=pieces[0].crc32 ^ 1)],
        lambda pieces: [],
        lambda pieces: pieces * 2,
    ],
    ids=["corrupt", "short", "long"],
)
def test_a_damaged_upload_leaves_nothing_and_can_be_sent_again(round_one, damage):
    served, a, _, task = round_one
    diff = a.filled(task, 1)
    assert code_of(lambda: a.push(task, diff, damage)) == Code.DATA_LOSS
    assert not list(served.folder.path.rglob("*.partial"))
    assert a.push(task, diff) == "ACCEPTED"


def test_the_first_of_two_pushes_stands(round_one):
    _, a, b, task = round_one
    before = a.pull(task)["0.bias"]
    answers = [client.push(task, a.filled(task, n)) for client, n in [(a, 2), (a, 100), (b, 0)]]
    assert answers == ["ACCEPTED", "DUPLICATE", "ACCEPTED"]
    assert torch.equal(a.pull(a.await_task("TRAIN", 2))["0.bias"], before + 1)


def test_a_round_goes_on_without_a_slow_client_whose_diff_is_then_stale():
    with coordinator({"federation.quorum": 1, "federation.round_timeout": 3}) as served:
        a, slow = served.seat("a"), served.seat("slow")
        task = a.await_task("TRAIN", 1)
        diff = a.filled(task, 1)
        a.push(task, diff)
        second = slow.await_task("TRAIN", 2)
        assert slow.push(task, diff) == "STALE it arrived after round 1 had closed"
        assert slow.push(second, diff) == "ACCEPTED"
        assert list(served.status().rounds[0].reported) == ["a"]


def test_a_run_whose_clients_all_die_fails_in_bounded_time():
    with coordinator({"federation.round_timeout": 0.2}) as served:
        served.seat("a"), served.seat("b")
        *_, last = served.stub.WatchStatus(pb.WatchStatusRequest(), timeout=30)
        assert last.status.phase == "failed"
        assert "a and b: nothing within federation.round_timeout" in last.status.error


def test_divergence_stops_the_run_and_keeps_the_last_good_model():
    with coordinator({"federation.clients": 1, "federation.lambda": 4}) as served:
        a = served.seat("a")
        first = a.await_task("TRAIN", 1)
        a.push(first, a.filled(first, 1))
        second = a.await_task("TRAIN", 2)
        good = a.pull(second)
        assert a.push(second, a.filled(second, 3e38)) == "ACCEPTED"
        assert "Training diverged in round 2" in a.await_task("ABANDON").reason
        eventually(served.folder.model.exists)
        assert encode(load_file(served.folder.model)) == encode(good)


def test_a_model_above_grpcs_message_limit_makes_the_round_trip():
    changes = {"model": "support.models:larger_than_a_message", "federation.clients": 1}
    with coordinator(changes) as served:
        a = served.seat("a")
        task = a.await_task("TRAIN", 1)
        before = a.pull(task)
        a.push(task, before)
        assert torch.equal(a.pull(a.await_task("TRAIN", 2))["1.weight"], 2 * before["1.weight"])
        first = served.status().rounds[0]
        assert first.bytes_down == first.bytes_up > 4 << 20


def test_an_acknowledged_push_survives_a_restart():
    with coordinator() as served:
        a, _ = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        before = a.pull(task)["0.bias"]
        a.push(task, a.filled(task, 2))
    with coordinator() as served:
        b = served.seat("b")
        assert served.status().waiting_for == "b to report in round 1"
        b.push(task, b.filled(task, 0))
        assert torch.equal(b.pull(b.await_task("TRAIN", 2))["0.bias"], before + 1)


def test_evidence_is_checked():
    x, y = torch.zeros(2, 1, 28, 28, dtype=torch.uint8), torch.tensor([0, 1])
    with coordinator(SCORED) as served:
        a = served.seat("a", samples=16)
        assert a.submit_histogram([8, 8]) == "REJECTED it has 2 counts for 3 classes"
        assert a.submit_histogram([9, 8, 0]).startswith("REJECTED it adds up to 17")
        assert [a.submit_histogram([8, 8, 0]) for _ in "12"] == ["ACCEPTED", "DUPLICATE"]
        assert a.submit_samples(x, y + 2) == "REJECTED it has labels outside 0 to 2"
        assert a.submit_samples(x[:1], y) == "REJECTED x is 1x1x28x28, not 2x1x28x28"
        assert a.submit_samples(x[:0], y[:0]) == "REJECTED x is 0x1x28x28, not 1x1x28x28"
        more = x[[0, 1, 1]], y[[0, 1, 1]]
        assert a.submit_samples(*more) == "REJECTED x is 3x1x28x28, not 2x1x28x28"
        assert [a.submit_samples(x, y) for _ in "12"] == ["ACCEPTED", "DUPLICATE"]


def test_auditions_take_no_part_in_fedavg_and_a_late_arrival_trains_unscored():
    changes = {"federation.quorum": 1, "audition.timeout": 3, "federation.rounds": 2}
    with coordinator(SCORED | changes) as served:
        a = served.seat("a")
        audition = a.await_task("AUDITION")
        a.submit_histogram([8, 8, 0])
        a.submit_samples(torch.zeros(2, 1, 28, 28, dtype=torch.uint8), torch.tensor([0, 1]))
        a.push(audition, a.filled(audition, 0.5))
        first = a.await_task("TRAIN", 1)
        assert first.model == audition.model
        late = served.seat("late")
        assert late.submit_histogram([8, 8, 0]) == "STALE auditions are not open"
        a.push(first, a.filled(first, 0.01))
        for client in (a, late):
            second = client.await_task("TRAIN", 2)
            assert client.push(second, client.filled(second, 0.01)) == "ACCEPTED"
        a.await_task("COLLECT")
        scored, unscored = served.stub.GetContributions(pb.GetContributionsRequest()).contributions
        assert (scored.HasField("gant"), unscored.HasField("gant")) == (True, False)
        assert unscored.flags[0].endswith("had not arrived when round 1 began.")


def test_status_by_round(round_one):
    served, a, _, task = round_one
    a.push(task, a.filled(task, 1))
    (first,) = served.stub.GetStatus(pb.GetStatusRequest(round=1)).status.rounds
    assert (first.state, first.picked, first.reported) == ("training", ["a", "b"], ["a"])
    assert code_of(lambda: served.stub.GetStatus(pb.GetStatusRequest(round=2))) == Code.NOT_FOUND


def test_calls_that_are_refused(round_one):
    served, a, _, task = round_one
    stub, stranger = served.stub, pb.PullModelRequest(ticket="stranger", model=task.model)
    assert code_of(lambda: list(stub.PullModel(stranger))) == Code.FAILED_PRECONDITION
    assert code_of(lambda: a.pull(pb.Task(model="../run"))) == Code.NOT_FOUND
    assert code_of(lambda: a.push(task, b"", run_id="other")) == Code.FAILED_PRECONDITION
    assert code_of(lambda: stub.PushDiff(iter([]))) == Code.FAILED_PRECONDITION
    assert code_of(lambda: served.seat("third")) == Code.RESOURCE_EXHAUSTED
    assert code_of(lambda: served.seat("two\nlines")) == Code.INVALID_ARGUMENT
    own_data = {"samples": 16, "fingerprint": "x" * 129}
    too_long = pb.JoinRequest(run_id=a.run_id, ticket="new", own_data=own_data)
    assert code_of(lambda: stub.Join(too_long)) == Code.INVALID_ARGUMENT
    early = pb.GetContributionsRequest()
    assert code_of(lambda: stub.GetContributions(early)) == Code.FAILED_PRECONDITION


def test_the_plan_holds_none_of_the_coordinators_paths(tmp_path):
    changes = {"data.root": str(tmp_path), "data.limit": 100}
    with coordinator(changes, base={}) as served:
        plan = served.stub.GetPlan(pb.GetPlanRequest()).plan_json
    assert json.loads(plan)["sharding"]["limit"] == 100
    assert str(tmp_path) not in plan


def test_a_client_whose_heartbeat_is_cut_is_known_to_be_gone_at_once(round_one):
    served, a, _, task = round_one
    heartbeat = a.stub.NextTask.future(pb.NextTaskRequest(ticket=a.ticket, known=task))
    time.sleep(0.3)
    heartbeat.cancel()
    eventually(lambda: not served.status().clients[0].connected, patience=4)


def test_the_order_of_arrival_does_not_change_the_model(tmp_path):
    # In float32, the sum of these depends on their order.
    values, models = {"a": 3e4, "b": 1e-3, "c": -3e4}, set()
    for order in ("abc", "cab"):
        (tmp_path / order).mkdir()
        with contextlib.chdir(order), coordinator({"federation.clients": 3}) as served:
            clients = {name: served.seat(name) for name in order}
            for name, client in clients.items():
                task = client.await_task("TRAIN", 1)
                client.push(
                    task, client.filled(task, 0) | {"0.bias": torch.full([16], values[name])}
                )
            models.add(client.await_task("TRAIN", 2).model)
    assert len(models) == 1
