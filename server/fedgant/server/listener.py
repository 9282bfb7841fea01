"""The listening socket, with the coordinator, health and reflection services on it."""

import errno
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.network import SERVER_OPTIONS, Address
from fedgant.proto import coordinator_pb2, coordinator_pb2_grpc

SERVICE_NAME = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].full_name

_SHUTDOWN_GRACE_SECONDS = 1.0


def check_listenable(address: Address, insecure: bool) -> None:
    """Fails before any slow set-up, and with the cause, which gRPC does not give."""
    if not address.is_loopback and not insecure:
        raise InputError(
            f"Listening on {address} would let anyone who can reach it join the run and read its "
            "model, unencrypted. Add --insecure on a network that you trust, or listen on "
            f"127.0.0.1:{address.port} and bring clients in through an SSH tunnel."
        )
    problem = f"Cannot listen on {address}"
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"{problem}: the host name is unknown. Check --listen.") from None
    failures = []
    for family, *_, socket_address in found:
        try:
            socket.create_server(socket_address, family=family).close()
        except OSError as error:
            failures.append(error.errno or 0)
    # gRPC is content with one of a name's addresses, and would share the port with the others.
    if errno.EADDRINUSE in failures:
        raise FedgantError(
            f"{problem}: port {address.port} is in use. Stop the program that has it, or choose "
            "another port with --listen."
        )
    if len(failures) == len(found):
        raise InputError(f"{problem}: {os.strerror(failures[0])}. Check --listen.")


@asynccontextmanager
async def listening(
    servicer: coordinator_pb2_grpc.CoordinatorServicer, address: Address
) -> AsyncIterator[Address]:
    """Gives the address as bound, which differs when the port asked for is 0."""
    server = grpc.aio.server(options=SERVER_OPTIONS)
    coordinator_pb2_grpc.add_CoordinatorServicer_to_server(servicer, server)
    health_servicer = health.aio.HealthServicer()
    await health_servicer.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    services = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
    try:
        port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise FedgantError(f"Cannot listen on {address}: another program has taken it.") from None
    await server.start()
    try:
        yield Address(address.host, port)
    finally:
        await server.stop(_SHUTDOWN_GRACE_SECONDS)
