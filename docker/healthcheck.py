"""Exits 0 if the coordinator in this container answers the standard gRPC health check."""

import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import DEFAULT_PORT, Address

with Destination(Address("127.0.0.1", DEFAULT_PORT)).open_channel() as channel:
    try:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 5)
    except grpc.RpcError as error:
        sys.exit(error.details())
sys.exit(answer.status != health_pb2.HealthCheckResponse.SERVING)
