"""Exits 0 if the coordinator in this container answers the standard gRPC health check.

Given its run folder, it asks over TLS, and trusts the run's own certificate.
"""

import sys
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedgant.common.wire.network import DEFAULT_PORT, Address
from fedgant.server.access.certificates import SERVER_NAME, as_pem, read_certificates
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.serve_command import ServeCommand

NO_PROXY = "grpc.enable_http_proxy", 0


def channel_to(folder: RunFolder) -> grpc.Channel:
    command = ServeCommand.read(folder.serving)
    if not (command and command.listen and folder.server_key.exists()):
        sys.exit("The coordinator does not listen yet.")
    port = Address.parse(command.listen_tls or command.listen).port
    trusted = grpc.ssl_channel_credentials(as_pem(read_certificates(folder.server_key)))
    name = "grpc.ssl_target_name_override", SERVER_NAME
    return grpc.secure_channel(f"127.0.0.1:{port}", trusted, [NO_PROXY, name])


if sys.argv[1:]:
    channel = channel_to(RunFolder(Path(sys.argv[1])))
else:
    channel = grpc.insecure_channel(f"127.0.0.1:{DEFAULT_PORT}", [NO_PROXY])
with channel:
    try:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
    except grpc.RpcError as error:
        sys.exit(error.details())
sys.exit(answer.status != health_pb2.HealthCheckResponse.SERVING)
