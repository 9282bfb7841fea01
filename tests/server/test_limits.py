"""Input past a limit is refused before it is read, and a slow caller holds up nobody."""

import contextlib
import socket
import threading
from pathlib import Path

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedgant.common import limits
from fedgant.common.errors import InputError
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server import listener
from fedgant.server.access import policy
from fedgant.server.startup import model_checks
from support.commands import eventually
from support.methods import outcome_of, request_for
from support.wire import code_of, coordinator

Code = grpc.StatusCode


def litter():
    return list(Path("run").rglob("*.partial"))


@pytest.fixture
def held():
    """Holds uploads back after their header, until the test is over."""
    yield (resume := threading.Event())
    resume.set()


def test_an_oversized_upload_is_answered_from_its_header(held):
    with coordinator({"scoring.evidence": "samples"}) as served:
        a = served.seat("a")

        def header_alone():
            yield request_for("SubmitSamples", ticket=a.ticket, size=1 << 30)
            held.wait(60)

        assert "above the limit" in a.stub.SubmitSamples(header_alone(), 20).verdict.reason
        upload = a.start_push(a.await_task("AUDITION"), b"", held, size=1 << 40)
        assert "above the limit" in upload.result(20).verdict.reason
        assert not litter()


def test_a_stalled_upload_holds_up_nobody_and_is_dropped(held, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 2)
    with coordinator() as served:
        a, b = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        diff = a.filled(task, 1)
        stalled = a.start_push(task, diff, held)
        eventually(litter)
        assert b.push(task, diff) == "ACCEPTED"
        assert (stalled.exception(30).code(), litter()) == (Code.DATA_LOSS, [])
        assert served.status().ignored[0].reason == "its diff stalled"
        assert a.push(task, diff) == "ACCEPTED"


def test_an_abandoned_upload_leaves_nothing_and_a_new_one_ends_an_old_one(held):
    with coordinator() as served:
        a, _ = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        diff = a.filled(task, 1)
        abandoned = a.start_push(task, diff, held)
        eventually(litter)
        abandoned.cancel()
        eventually(lambda: not litter())
        forgotten = a.start_push(task, diff, held)
        eventually(litter)
        assert a.push(task, diff) == "ACCEPTED"
        assert (forgotten.exception(30).code(), litter()) == (Code.DATA_LOSS, [])


def test_one_callers_calls_in_flight_are_limited_and_others_go_on():
    with coordinator() as served:
        greedy, other = served.seat_invited("a"), served.seat_invited("b")
        request = pb.WatchStatusRequest()
        watches = [greedy.stub.WatchStatus(request) for _ in range(limits.MAX_CALLS_PER_INVITE)]
        for watch in watches:
            next(watch)
        with pytest.raises(grpc.RpcError, match="limit of 32 calls in flight"):
            greedy.stub.GetStatus(pb.GetStatusRequest())
        other.await_task("TRAIN", 1)
        watches.pop().cancel()

        def is_answered():
            with contextlib.suppress(grpc.RpcError):
                return greedy.stub.GetStatus(pb.GetStatusRequest())

        eventually(is_answered, patience=20)


def test_plaintext_callers_share_one_limit(monkeypatch):
    monkeypatch.setattr(listener, "max_plaintext_calls", lambda _: 1)
    with coordinator() as served:
        next(watch := served.stub.WatchStatus(pb.WatchStatusRequest()))
        assert code_of(served.status) == Code.UNAVAILABLE
        served.seat_invited("a")
        watch.cancel()


def test_health_watchers_are_limited_and_take_nobodys_place(monkeypatch):
    monkeypatch.setattr(policy, "MAX_HEALTH_CALLS", 1)
    with coordinator() as served:
        health, request = HealthStub(served.channel), HealthCheckRequest()
        long = HealthCheckRequest(service="x" * 2000)
        assert code_of(lambda: next(health.Watch(long))) == Code.INVALID_ARGUMENT
        watch = health.Watch(request)
        assert next(watch).status == HealthCheckResponse.SERVING
        assert code_of(lambda: health.Check(request)) == Code.UNAVAILABLE
        assert served.status().phase == "joining"
        watch.cancel()


def test_connections_are_limited_and_those_that_are_in_go_on(monkeypatch):
    monkeypatch.setattr(listener, "max_connections", lambda _: 3)
    with coordinator() as served, contextlib.ExitStack() as stack:
        served.status()
        address = served.address.host, served.address.port
        idle = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(3)]
        assert [bool(connection.recv(1)) for connection in idle].count(False) == 1
        assert served.status().phase == "joining"


@pytest.mark.parametrize(
    ("fields", "samples"),
    [
        ({"name": "x" * 101}, 16),
        ({"ticket": "x" * 1025}, 16),
        ({}, 0),
        ({}, 10**12 + 1),
        # Its sample batch would be 1.6 GB.
        ({}, 16_000_000),
    ],
)
def test_a_join_past_a_limit_takes_no_seat(fields, samples):
    changes = {"scoring.evidence": "samples", "scoring.samples_per_client": 10**7}
    with coordinator(changes) as served:
        fields = {"run_id": served.status().run_id, "ticket": "t"} | fields
        request = request_for("Join", **fields)
        request.own_data.fingerprint, request.own_data.samples = "data", samples
        assert outcome_of(served.channel, "Join", [request]) == Code.INVALID_ARGUMENT
        assert not served.status().clients


def test_a_message_above_4_mib_is_refused():
    with coordinator() as served:
        assert outcome_of(served.channel, "Join", [bytes(5 << 20)]) == Code.RESOURCE_EXHAUSTED
        assert served.status().phase == "joining"


def test_a_model_past_the_limit_is_refused_before_the_run_exists(monkeypatch):
    monkeypatch.setattr(model_checks, "MAX_MODEL_BYTES", 1000)
    with pytest.raises(InputError, match="Choose a smaller model"), coordinator():
        pass
    assert not Path("run").exists()


def test_refusals_cannot_fill_the_log():
    with coordinator() as served:
        served.invite("taken")
        for _ in range(100):
            code_of(lambda: served.seat("taken"))
    assert 20 <= served.folder.log.read_text().count("Refused Join") <= 40
