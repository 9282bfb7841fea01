"""The HTTP server of the dashboard and of the metrics."""

import socket
import threading
from collections.abc import Callable
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any

from fedgant.common.wire.network import Address

MOST_CONNECTIONS = 256
"""Each takes a thread and an open file, in a process that may be a coordinator's."""


class HttpServer(ThreadingTCPServer):
    """It has a thread for each connection, and closes any connection past its limit."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, address: Address, handler: Callable[..., BaseRequestHandler]) -> None:
        self._connections = threading.BoundedSemaphore(MOST_CONNECTIONS)
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
        # Of a name's addresses, IPv4 is the one that most callers try.
        self.address_family = min(family for family, *_ in found)
        super().__init__((address.host, address.port), handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._connections.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._connections.release()
