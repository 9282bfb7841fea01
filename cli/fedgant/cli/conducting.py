"""A coordinator at work in a terminal, with or without clients of its own."""

import asyncio
import contextlib
import shlex
import socket
from collections.abc import Coroutine, Sequence
from pathlib import Path

from fedgant.cli import views
from fedgant.cli.local_clients import check_data_is_unchanged, client_options, run_clients
from fedgant.cli.progress import Narrator
from fedgant.cli.terminal import say
from fedgant.common.devices import describe_device
from fedgant.common.errors import FedgantError
from fedgant.common.model_names import is_factory
from fedgant.common.network import Address
from fedgant.common.wording import counted
from fedgant.server.coordinator import Coordinator
from fedgant.server.listener import listening
from fedgant.server.preparation import Preparation
from fedgant.server.storage.run_folder import RunFolder


class Conductor:
    def __init__(self, folder: RunFolder, preparation: Preparation, resumed: bool) -> None:
        self._folder = folder
        self._preparation = preparation
        self._resumed = resumed

    async def serve(self, address: Address, keep_serving: bool) -> None:
        coordinator = Coordinator(self._folder, self._preparation, clients_outlive=True)
        async with listening(coordinator.servicer, address) as bound:
            self._introduce(coordinator, bound)
            say(f"Each client joins with: {self._join_command(bound)}")
            await self._conduct(coordinator)
            if keep_serving:
                say(f"Still serving on {bound}. Press Ctrl-C to stop.")
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.Event().wait()
        self._raise_if_failed(coordinator)

    async def run_with_clients(self, address: Address, sites: Sequence[Path], device: str) -> None:
        coordinator = Coordinator(self._folder, self._preparation, clients_outlive=False)
        async with listening(coordinator.servicer, address) as bound:
            logs = self._folder.path / "clients"
            state = coordinator.ledger.state
            options = client_options(state, self._preparation.data_root, sites, bound, device, logs)
            check_data_is_unchanged(state, options, self._folder.path)
            self._introduce(coordinator, bound)
            say(f"Starting a process for each client, with its log under {logs}")
            clients = run_clients(options, may_fail=lambda: bool(coordinator.ledger.state.failure))
            await _together(self._conduct(coordinator), clients)
        self._raise_if_failed(coordinator)

    async def _conduct(self, coordinator: Coordinator) -> None:
        async def narrate() -> None:
            with Narrator() as narrator:
                async for status in coordinator.ledger.statuses():
                    narrator.show(status)

        try:
            await _together(coordinator.drive(), narrate())
        except BaseException:
            say(f"The run is saved in {self._folder.path}, and the same command resumes it.")
            raise
        status = coordinator.ledger.status()
        if status.phase == "done":
            views.print_outcome(status)
            say(f"The model, the report and the tables are in {self._folder.path}")
        await coordinator.see_clients_off()

    def _introduce(self, coordinator: Coordinator, address: Address) -> None:
        state = coordinator.ledger.state
        settings, federation = state.settings, state.settings.federation
        sharding = state.charter.plan.sharding
        split = f" ({sharding.partition.name} partition)" if sharding else ""
        say(
            f"{'Resuming' if self._resumed else 'Starting'} run {state.charter.plan.run_id} in "
            f"{self._folder.path}: {settings.model} on {settings.data.name} data{split}, "
            f"{counted(federation.clients, 'client')}, {counted(federation.rounds, 'round')}"
        )
        device = describe_device(self._preparation.classifier.device)
        say(f"The coordinator runs on {device} and listens on {address}")

    def _join_command(self, address: Address) -> str:
        plan, root = self._preparation.plan, self._preparation.data_root
        if address.is_wildcard:
            address = Address(socket.gethostname(), address.port)
        words = ["fedgant", "join", str(address)]
        if not plan.sharding:
            words += ["--data", "PATH"]
        elif root:
            words += ["--data-root", str(root)]
        if plan.evidence == "samples" and not plan.has_public_shards:
            words += ["--share-samples"]
        if is_factory(plan.model):
            words += ["--model", plan.model]
        return shlex.join(words)

    def _raise_if_failed(self, coordinator: Coordinator) -> None:
        state = coordinator.ledger.state
        if state.failure:
            kept = f"The last good model is {self._folder.model}. " if state.rounds_done else ""
            advice = "The same command tries again from here, and other settings need a new run."
            raise FedgantError(f"{state.failure}\n{kept}{advice}")


async def _together(*jobs: Coroutine[None, None, None]) -> None:
    """Runs all to their end. The first to fail stops the others, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
