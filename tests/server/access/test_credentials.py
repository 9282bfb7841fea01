"""Who is refused, on every method that the service has."""

import contextlib
import threading
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.access.certificates import SERVER_NAME
from fedgant.server.access.invites import revoke
from fedgant.server.storage.folders import RunFolder
from support.commands import eventually
from support.methods import METHODS, outcome_of, request_for, ticket_holder
from support.wire import HandClient, code_of, coordinator

Code = grpc.StatusCode
REFUSALS = {Code.UNAUTHENTICATED, Code.PERMISSION_DENIED}
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
# A new method has to be put in one of these, or else carry a ticket.
FOR_WATCHERS = {"GetStatus", "WatchStatus", "GetContributions"}
FOR_ANY_CLIENT = {"GetPlan"}
AS_ONESELF = set(METHODS) - FOR_WATCHERS - FOR_ANY_CLIENT


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Round 1 is open to a and b, who are invited, and to c, who is not."""
    folder = tmp_path_factory.mktemp("credentials")
    with contextlib.chdir(folder), coordinator({"federation.clients": 3}) as served:
        invite = served.invite("a")
        served.a = HandClient(CoordinatorStub(served.dial(invite)), "a", 16)
        second = served.invite("b")
        HandClient(CoordinatorStub(served.dial(second)), "b", 16)
        served.seat("c")
        served.task = served.a.await_task("TRAIN", 1)
        foreign = served.invite("a", folder=RunFolder(folder / "other")).invite
        stranger = grpc.secure_channel(
            str(served.tls),
            grpc.ssl_channel_credentials(invite.invite.authority.encode()),
            [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)],
        )
        # It trusts this run's certificate, so that only its token can be what is refused.
        borrowed = invite.invite.model_copy(update={"token": foreign.token})
        served.channels = {
            "nobody": stranger,
            "another run's": served.dial(replace(invite, invite=borrowed)),
            "revoked": served.dial(served.invite("gone")),
            "watcher": served.dial(served.invite("eye", "watcher")),
            "a": served.dial(invite),
            "b": served.dial(second),
            "plaintext": served.channel,
        }
        served.token = invite.invite.token
        revoke(served.folder, "gone")
        with stranger:
            yield served


def call_as_a(run, caller, method, metadata=None):
    """A request that is good in every way, when it comes from a."""
    fields = {"ticket": run.a.ticket, "run_id": run.a.run_id, "name": "a", "model": run.task.model}
    request = request_for(method, **fields)
    if method == "Join":
        request.own_data.fingerprint = "a"
    if method == "RefuseTerms":
        request.name = "a"
    before = run.folder.store.read()
    code = outcome_of(run.channels[caller], method, [request], metadata)
    assert code not in REFUSALS or run.folder.store.read() == before
    return code


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("caller", ["nobody", "another run's", "revoked"])
def test_without_a_valid_credential_every_method_is_refused(run, caller, method):
    assert call_as_a(run, caller, method) == Code.UNAUTHENTICATED


@pytest.mark.parametrize("method", METHODS)
def test_a_watcher_reaches_the_status_alone(run, method):
    code = call_as_a(run, "watcher", method)
    assert code not in REFUSALS if method in FOR_WATCHERS else code == Code.PERMISSION_DENIED


@pytest.mark.parametrize("method", sorted(AS_ONESELF))
@pytest.mark.parametrize("caller", ["b", "plaintext"])
def test_nobody_acts_under_an_invited_name_even_with_its_ticket(run, caller, method):
    # A client that refuses the terms has no ticket yet, and gives only its name.
    assert method == "RefuseTerms" or ticket_holder(request_for(method)) is not None
    # On a plaintext listener, even the right token proves nothing.
    shown = [("authorization", f"Bearer {run.token}")] if caller == "plaintext" else None
    assert call_as_a(run, caller, method, shown) == Code.PERMISSION_DENIED


@pytest.mark.parametrize("method", METHODS)
def test_the_same_requests_get_through_from_the_client_itself(run, method):
    assert call_as_a(run, "a", method) not in {*REFUSALS, Code.UNKNOWN, Code.UNIMPLEMENTED}


@pytest.mark.parametrize("caller", ["b", "plaintext"])
def test_a_name_cannot_be_claimed_with_a_new_ticket(run, caller):
    for name in ("a", "gone", "eye"):
        request = request_for("Join", run_id=run.a.run_id, ticket="new", name=name)
        assert outcome_of(run.channels[caller], "Join", [request]) == Code.PERMISSION_DENIED


def test_the_same_data_does_not_lead_into_an_invited_seat(run):
    request = request_for("Join", run_id=run.a.run_id, ticket="new", only_if_seated=True)
    request.own_data.fingerprint = "a"
    assert run.stub.Join(request).name == ""


def test_a_stranger_gets_health_and_nothing_else(run):
    stranger = run.channels["nobody"]
    answer = health_pb2_grpc.HealthStub(stranger).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
    for method in (REFLECTION, "NoSuchMethod"):
        assert outcome_of(stranger, method, [b""]) == Code.UNAUTHENTICATED
    assert outcome_of(run.channels["watcher"], REFLECTION, [b""]) == Code.OK


def test_no_client_can_pull_anothers_evidence():
    with coordinator({"scoring.evidence": "samples"}) as served:
        a, b = served.seat_invited("a"), served.seat_invited("b")
        task = a.await_task("AUDITION")
        a.push(task, a.filled(task, 1))
        a.submit_samples(torch.zeros(2, 1, 28, 28, dtype=torch.uint8), torch.tensor([0, 1]))
        held = served.folder.store.load().clients["a"]
        for file in (held.audition.file, held.evidence):
            assert code_of(lambda file=file: b.pull(pb.Task(model=file))) == Code.NOT_FOUND


def test_revoking_ends_calls_in_flight_and_the_round_does_not_wait():
    with coordinator({"federation.quorum": 1}) as served:
        a, b = served.seat_invited("a"), served.seat_invited("b")
        task, resume = a.await_task("TRAIN", 1), threading.Event()
        watch = b.stub.WatchStatus(pb.WatchStatusRequest(), timeout=30)
        next(watch)
        upload = b.start_push(task, b.filled(task, 9), resume)
        eventually(lambda: list(Path("run").rglob("*.partial")))
        revoke(served.folder, "b")
        resume.set()
        assert upload.exception().code() == Code.UNAUTHENTICATED
        a.push(task, a.filled(task, 1))
        assert code_of(lambda: list(watch)) == Code.UNAUTHENTICATED
        a.await_task("TRAIN", 2)
        status = served.status()
        assert (status.rounds[0].reported, status.clients[1].revoked) == (["a"], True)
        served.seat_invited("b").await_task("TRAIN", 2)


def test_a_loopback_listener_turns_to_tls_with_the_first_invite():
    with coordinator(trust="anyone-until-invites") as served:
        assert served.status().phase == "joining"
        invite = served.invite("a", address=served.address)
        assert code_of(served.status) in (Code.UNAUTHENTICATED, Code.UNAVAILABLE, Code.CANCELLED)
        stub = CoordinatorStub(served.dial(invite))
        assert stub.GetStatus(pb.GetStatusRequest(), 30, wait_for_ready=True).status.total_clients
        revoke(served.folder, "a")
        assert code_of(served.status) == Code.UNAVAILABLE
