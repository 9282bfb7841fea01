"""Where the clients of `fedgant run` are hosted: on this machine, or on a Ray cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from fedgant.cli.workers.local import InProcessWorker, LocalWorkers
from fedgant.cli.workers.local_clients import LocalClients
from fedgant.cli.workers.placement import place, suitable_workers
from fedgant.client.options import ClientOptions
from fedgant.client.training.loop import warn_about_precision
from fedgant.common.config.settings import Settings
from fedgant.common.models.devices import find_devices
from fedgant.server.coordinator import Coordinator
from fedgant.server.listener import Listener
from fedgant.server.storage.folders import RunFolder


class Workers(Protocol):
    """A place to host the clients of `fedgant run`, with the listener that they reach."""

    count: int

    def listener(self, coordinator: Coordinator) -> Listener: ...

    async def run(self, pools: Sequence[Sequence[ClientOptions]], folder: RunFolder) -> None:
        """Runs one worker for each pool until all have ended. Raises if one fails."""


@contextmanager
def open_workers(
    settings: Settings, hosted: LocalClients, count: int | None, ray: str | None, device: str
) -> Iterator[Workers]:
    clients, threads = settings.federation.clients, settings.training.threads
    if not ray:
        # The clients say this too, but only in their logs.
        warn_about_precision(settings.training, find_devices(device)[0])
    if hosted.has_python_objects:
        yield InProcessWorker()
        return
    if not ray:
        yield LocalWorkers(min(count or suitable_workers(threads, device), clients))
        return
    from fedgant.cli.workers import ray_cluster

    with ray_cluster.connected(ray):
        yield ray_cluster.RayWorkers(place(ray_cluster.nodes(), count, clients, threads, device))
