"""The port on which Prometheus reads a live run's metrics."""

import asyncio
import math
import threading
import time
from typing import Self

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from fedgant.common.errors import FedgantError
from fedgant.common.wire.http_server import HttpServer
from fedgant.common.wire.network import Address
from fedgant.server.coordinator import Coordinator
from fedgant.server.live.metrics import measure

_REUSE_SECONDS = 1.0
"""However often anyone asks, the run is measured no more often than this."""
_ANSWER_SECONDS = 10.0
_MOST_LINGER_SECONDS = 90.0
_POLL_SECONDS = 0.1


class _Handler(MetricsHandler):
    # An idle connection would otherwise keep its thread for the rest of the run.
    timeout = _ANSWER_SECONDS


class _Server(HttpServer):
    def handle_error(self, *_: object) -> None:
        """The scrape has failed, which Prometheus records. A traceback would only fill the log."""


class MetricsListener(Collector):
    """Answers on threads of its own, but measures on the event loop, which owns the run's state."""

    def __init__(self, coordinator: Coordinator, address: Address) -> None:
        self.address = address
        """As bound, which differs when the port asked for is 0."""
        self._coordinator = coordinator
        self._loop = asyncio.get_running_loop()
        self._metrics: list[Metric] = []
        self._measured_at = -math.inf
        self._interval = math.inf
        self._has_told_the_end = False

    async def __aenter__(self) -> Self:
        registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector("fedgant", registry=registry)
        try:
            self._server = _Server(self.address, _Handler.factory(registry))
        except OSError as error:
            raise FedgantError(f"Cannot listen on {self.address}: {error.strerror}.") from None
        self.address = Address(self.address.host, self._server.socket.getsockname()[1])
        threading.Thread(target=self._server.serve_forever, name="metrics", daemon=True).start()
        return self

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if not error:
                await self._await_last_scrape()
        finally:
            await asyncio.to_thread(self._server.shutdown)
            self._server.server_close()

    def collect(self) -> list[Metric]:
        return asyncio.run_coroutine_threadsafe(self._latest(), self._loop).result(_ANSWER_SECONDS)

    async def _latest(self) -> list[Metric]:
        ledger, now = self._coordinator.ledger, time.monotonic()
        if now - self._measured_at > _REUSE_SECONDS:
            self._metrics = measure(ledger, self._coordinator.status)
            self._interval, self._measured_at = now - self._measured_at, now
            self._has_told_the_end = ledger.state.phase in ("done", "failed")
        return self._metrics

    async def _await_last_scrape(self) -> None:
        """Lets a regular scraper see how the run has ended, or it takes the exit for a crash."""
        end = self._measured_at + 2 * self._interval
        if self._has_told_the_end or not time.monotonic() < end < math.inf:
            return
        self._coordinator.log.write(None, "Waiting for the last scrape of the metrics")
        end = min(end, time.monotonic() + _MOST_LINGER_SECONDS)
        while time.monotonic() < end and not self._has_told_the_end:
            await asyncio.sleep(_POLL_SECONDS)
        # The answer has yet to be written.
        await asyncio.sleep(_POLL_SECONDS)
