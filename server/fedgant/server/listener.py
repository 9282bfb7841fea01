"""A listening socket, with the coordinator, health and reflection services on it."""

import asyncio
import errno
import os
import socket
from typing import TYPE_CHECKING, Self

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.limits import max_connections, max_plaintext_calls
from fedgant.common.process import allow_many_open_files
from fedgant.common.wire.network import Address, server_options
from fedgant.proto import coordinator_pb2, coordinator_pb2_grpc
from fedgant.server.access.certificates import KeyPair, run_key_pair
from fedgant.server.access.gate import Gate
from fedgant.server.access.policy import Policy, Trust
from fedgant.server.storage.invite_list import InviteList

if TYPE_CHECKING:
    # It loads torch, and a port in use should be reported before that.
    from fedgant.server.coordinator import Coordinator

SERVICE_NAME = coordinator_pb2.DESCRIPTOR.services_by_name["Coordinator"].full_name

_SHUTDOWN_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.1


def check_listenable(address: Address, flag: str = "--listen") -> None:
    """Raises if the address cannot be listened on.

    It does so before any slow set-up, and with the cause, which gRPC does not give.
    """
    problem = f"Cannot listen on {address}"
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"{problem}: the host name is unknown. Check {flag}.") from None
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
            f"another port with {flag}."
        )
    if len(failures) == len(found):
        raise InputError(f"{problem}: {os.strerror(failures[0])}. Check {flag}.")


class Listener:
    """A gRPC server on one address, which runs for the length of an `async with` block."""

    def __init__(
        self,
        coordinator: "Coordinator",
        address: Address,
        trust: Trust,
        own: KeyPair | None,
        invite_list: InviteList | None = None,
    ) -> None:
        """Sets the listener up.

        `own` is the operator's certificate. `invite_list` is used in place of the run's invites.
        """
        self.address = address
        """As bound, which differs when the port asked for is 0."""
        self.trust = trust
        self._coordinator = coordinator
        self._folder = coordinator.ledger.folder
        self._own = own
        self._invite_list = invite_list or self._folder.invite_list

    async def __aenter__(self) -> Self:
        if self.trust == "anyone-until-invites" and self._folder.invite_list.invitees():
            self.trust = "invited"
        starting = asyncio.create_task(self._start())
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            # A server that is left half started prints a traceback as the process ends.
            await starting
            await self._server.stop(None)
            raise
        self._watching = asyncio.create_task(self._turn_to_tls_once_invited())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._watching.cancel()
        await asyncio.wait([self._watching])
        await self._server.stop(_SHUTDOWN_GRACE_SECONDS)

    async def _turn_to_tls_once_invited(self) -> None:
        """Restarts a plaintext loopback listener with TLS once the run has invites.

        That is needed because a tunnel can bring anyone to a loopback port.
        """
        try:
            while self.trust == "anyone-until-invites":
                await asyncio.sleep(_POLL_SECONDS)
                if self._folder.invite_list.invitees():
                    await self._server.stop(None)
                    self.trust = "invited"
                    await self._start()
                    news = f"The run now has invites, so {self.address} takes only those, over TLS"
                    self._coordinator.log.write(None, news)
        except (FedgantError, OSError) as error:
            self._coordinator.note_fault(error)

    async def _start(self) -> None:
        settings = self._coordinator.ledger.state.settings
        federation = settings.federation
        # Every client auditions, however few a round picks.
        uploaders = federation.clients if settings.scoring.enabled else federation.picks
        allow_many_open_files()
        policy = Policy(self.trust, self._invite_list, max_plaintext_calls(federation.clients))
        server = grpc.aio.server(
            interceptors=[Gate(policy, self._coordinator)],
            options=server_options(max_connections(federation.clients), uploaders),
        )
        await _add_services(server, self._coordinator.servicer)
        try:
            if self.trust == "invited":
                port = server.add_secure_port(str(self.address), self._credentials())
            else:
                port = server.add_insecure_port(str(self.address))
        except RuntimeError:
            raise FedgantError(
                f"Cannot listen on {self.address}: another program has taken it."
            ) from None
        self._server, self.address = server, Address(self.address.host, port)
        await server.start()

    def _credentials(self) -> grpc.ServerCredentials:
        # gRPC shows the first, unless the caller asks for a name that only a later one has.
        pairs = filter(None, [self._own, run_key_pair(self._folder.server_key)])
        return grpc.ssl_server_credentials([(pair.key, pair.chain) for pair in pairs])


async def _add_services(
    server: grpc.aio.Server, servicer: coordinator_pb2_grpc.CoordinatorServicer
) -> None:
    coordinator_pb2_grpc.add_CoordinatorServicer_to_server(servicer, server)
    health_servicer = health.aio.HealthServicer()
    await health_servicer.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    services = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(services, server)
