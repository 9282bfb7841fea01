"""Clients that have none of fedgant's code can still read the status."""

import json
import socket
import subprocess
import sys

import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from fedgant.common.errors import FedgantError
from fedgant.server import listener
from fedgant.server.listener import check_listenable
from support import REPOSITORY
from support.wire import coordinator

SERVICE = "fedgant.v1.Coordinator"

STRANGER = """
import json, sys, grpc, coordinator_pb2 as pb, coordinator_pb2_grpc as rpc
stub = rpc.CoordinatorStub(grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]))
rounds = stub.GetStatus(pb.GetStatusRequest(round=1)).status.rounds
assert "fedgant" not in sys.modules
print(json.dumps([[r.round, r.state, list(r.picked)] for r in rounds]))
"""


@pytest.fixture
def served():
    with coordinator({"federation.clients": 1}) as served:
        served.seat("a").await_task("TRAIN", 1)
        yield served


def test_with_only_the_proto_file(served):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{REPOSITORY}/proto/fedgant/proto"]
    outputs = ["--python_out=.", "--grpc_python_out=."]
    subprocess.run([*protoc, *outputs, "coordinator.proto"], check=True)
    output = subprocess.check_output([sys.executable, "-c", STRANGER, str(served.address)])
    assert json.loads(output) == [[1, "training", ["a"]]]


def test_with_only_reflection(served):
    database = ProtoReflectionDescriptorDatabase(served.channel)
    assert SERVICE in database.get_services()
    service = descriptor_pool.DescriptorPool(database).FindServiceByName(SERVICE)
    method = service.FindMethodByName("GetStatus")
    request, response = map(
        message_factory.GetMessageClass, [method.input_type, method.output_type]
    )
    call = served.channel.unary_unary(
        f"/{SERVICE}/GetStatus", request.SerializeToString, response.FromString
    )
    assert [(r.round, r.picked) for r in call(request(round=1)).status.rounds] == [(1, ["a"])]


@pytest.mark.parametrize("service", ["", SERVICE])
def test_health(served, service):
    request = health_pb2.HealthCheckRequest(service=service)
    answer = health_pb2_grpc.HealthStub(served.channel).Check(request)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_the_port_is_not_shared(served):
    with pytest.raises(FedgantError, match=f"port {served.address.port} is in use"):
        check_listenable(served.address)
    with pytest.raises(OSError, match="in use"):
        socket.create_server(("127.0.0.1", served.address.port), reuse_port=True)


@pytest.mark.parametrize(("evidence", "uploaders"), [("none", 2), ("samples", 50)])
def test_the_upload_buffer_is_shared_by_all_who_may_upload_at_once(
    evidence, uploaders, monkeypatch
):
    asked = set()
    monkeypatch.setattr(listener, "server_options", lambda _, count: asked.add(count) or [])
    changes = {"federation.clients": 50, "federation.per_round": 2, "scoring.evidence": evidence}
    with coordinator(changes):
        assert asked == {uploaders}
