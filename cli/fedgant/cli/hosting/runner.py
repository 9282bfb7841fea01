"""A coordinator at work in a terminal, with or without clients of its own."""

import asyncio
import contextlib
import shlex
import socket
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import replace

from fedgant.cli.hosting.listeners import Listeners
from fedgant.cli.output.outcome import print_model_warnings, print_outcome, report_if_readable
from fedgant.cli.output.progress import ProgressDisplay
from fedgant.cli.output.suggestions import (
    as_argument,
    invite_line,
    join_choices,
    join_line,
    ways_on,
)
from fedgant.cli.output.terminal import TERMINAL, say
from fedgant.cli.workers.backends import Workers
from fedgant.cli.workers.local_clients import LocalClients
from fedgant.client.options import ClientOptions
from fedgant.common.errors import FedgantError
from fedgant.common.models.devices import describe_device
from fedgant.common.text import counted, listed
from fedgant.common.wire.network import Address
from fedgant.server.access.signing import run_fingerprint
from fedgant.server.coordinator import Coordinator
from fedgant.server.listener import Listener
from fedgant.server.startup.cost import announcement, describe_auditions, warning_of_few_steps
from fedgant.server.startup.preparation import Preparation
from fedgant.server.storage.folders import ResultsFolder, RunFolder


class Runner:
    """Runs a coordinator and its listeners, and prints the run's progress and outcome."""

    def __init__(self, folder: RunFolder, preparation: Preparation, resumed: bool) -> None:
        self.folder = folder
        self._preparation = preparation
        self._resumed = resumed

    async def serve(
        self,
        listening: Listeners,
        keep_serving: bool,
        in_background: Callable[[Address], None] | None = None,
        metrics: Address | None = None,
    ) -> None:
        """Runs the coordinator for clients that join from elsewhere.

        `in_background` is told the address, and the terminal is then left to the caller.
        """
        coordinator = Coordinator(
            self.folder, self._preparation, clients_outlive=True, echo=TERMINAL
        )
        self._print_run(coordinator)
        coordinator.start()
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._saying_how_to_resume(coordinator))
            await _serve_metrics(stack, coordinator, metrics)
            for address, trust in listening.addresses:
                listener = Listener(coordinator, address, trust, listening.own)
                self._print_listener(coordinator, await stack.enter_async_context(listener))
            self._warn_about_invites(listening)
            if in_background:
                in_background(listener.address)
            await self._drive(coordinator, ProgressDisplay(live=not in_background, lines=False))
            if keep_serving:
                coordinator.finish()
                if advice := self._advice_after_failure(coordinator):
                    say(f"The run stands still until this command is ended. {advice}")
                say(f"Still serving on {listener.address}. Press Ctrl-C to stop.")
                with contextlib.suppress(asyncio.CancelledError):
                    await coordinator.keep_serving()
        coordinator.finish()
        self._raise_if_failed(coordinator)

    async def run_with_clients(
        self,
        clients: LocalClients,
        device: str,
        workers: Workers,
        dashboard: str | None,
        metrics: Address | None,
    ) -> None:
        coordinator = Coordinator(self.folder, self._preparation, clients_outlive=False)
        coordinator.start()
        async with contextlib.AsyncExitStack() as stack:
            listener = await stack.enter_async_context(workers.listener(coordinator))
            logs, bound = self.folder.clients, listener.address
            state = coordinator.ledger.state
            options = clients.options(state, self._preparation.data_root, bound, device, logs)
            key = run_fingerprint(self.folder)
            options = [replace(one, coordinator_key=key) for one in options]
            clients.check_data_is_unchanged(state, self.folder.path)
            stack.enter_context(self._saying_how_to_resume(coordinator))
            self._print_run(coordinator)
            say(f"It listens on {bound}{', with TLS' if listener.trust == 'invited' else ''}")
            await _serve_metrics(stack, coordinator, metrics)
            say(f"Starting {counted(workers.count, 'worker')} for the clients, with logs in {logs}")
            if dashboard:
                say(f"The dashboard is at {dashboard}", "bold")
            else:
                watch = shlex.join(["fedgant", "dashboard", as_argument(self.folder.path)])
                say(f"To watch it in a browser, run: {watch}")
            pools = [options[index :: workers.count] for index in range(workers.count)]
            await _together(
                self._drive(coordinator, ProgressDisplay()), workers.run(pools, self.folder)
            )
        coordinator.finish()
        self._raise_if_failed(coordinator)
        if self._preparation.local:
            _print_site_models(options)

    @contextlib.contextmanager
    def _saying_how_to_resume(self, coordinator: Coordinator) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if not coordinator.ledger.state.failure and coordinator.ledger.state.phase != "done":
                say(f"The run is saved in {self.folder.path}, and the same command resumes it.")
            raise

    async def _drive(self, coordinator: Coordinator, display: ProgressDisplay) -> None:
        async def show_progress() -> None:
            with display:
                async for status in coordinator.status.changes(brief=True):
                    display.show(status)

        await _together(coordinator.drive(), show_progress())
        status = coordinator.status.now(brief=True)
        if status.phase == "done":
            print_model_warnings(status.warnings)
            print_outcome(status, report_if_readable(self.folder.report))
            model = "shared layers" if self._preparation.local else "model"
            say(f"The {model}, the report and the tables are in {self.folder.path}")
            if self.folder.page.exists():
                say(f"To read the report, open {self.folder.page}")
            if (whole := self.folder.whole.report).exists():
                say(
                    "It hides the class counts. To draw the report with them, for the coordinator "
                    f"alone, run: fedgant report {as_argument(whole.parent)}"
                )
        await coordinator.wait_for_collection()

    def _print_run(self, coordinator: Coordinator) -> None:
        state = coordinator.ledger.state
        settings, federation = state.settings, state.settings.federation
        sharding = state.charter.plan.sharding
        split = f" ({sharding.partition.name} partition)" if sharding else ""
        say(
            f"{'Resuming' if self._resumed else 'Starting'} run {state.charter.plan.run_id} in "
            f"{self.folder.path}: {settings.model} on {settings.data.name} data{split}, "
            f"{counted(federation.clients, 'client')}, {counted(federation.rounds, 'round')}"
        )
        for amendment in state.amendments:
            say(amendment.describe())
        say(f"The coordinator runs on {describe_device(self._preparation.classifier.device)}")
        say(f"It signs with the key {run_fingerprint(self.folder)}")
        if settings.scoring.has_auditions and not self._resumed:
            say(describe_auditions(settings))
            plan, sizes = state.charter.plan, state.charter.shard_sizes
            kept = [size - plan.sample_batch_size(size) for size in sizes]
            if warning := warning_of_few_steps(settings, kept):
                say(warning, "yellow")
        if settings.scoring.retrains and not self._resumed:
            say(announcement(settings, self._preparation.classifier, self._preparation.frozen))

    def _print_listener(self, coordinator: Coordinator, listener: Listener) -> None:
        address = listener.address
        if listener.trust == "invited":
            say(f"It listens on {address}, with TLS, for invited callers only")
            say(f"Invite each client with: {invite_line(self.folder.path, address)}")
            return
        say(f"It listens on {address}, in plaintext, for anyone who can reach that")
        if address.is_wildcard:
            address = Address(socket.gethostname(), address.port)
        settings, root = coordinator.ledger.state.settings, self._preparation.data_root
        say(f"Each client joins with: {join_line(str(address), settings, root)}")
        if choices := join_choices(settings):
            say(choices)

    def _warn_about_invites(self, listening: Listeners) -> None:
        invitees = self.folder.invite_list.valid()
        if invitees and all(trust == "anyone" for _, trust in listening.addresses):
            say("No invite works without TLS. Drop --insecure, or add --listen-tls.", "yellow")
        elif not listening.own and (names := [i.name for i in invitees if i.needs_own_certificate]):
            say(f"Without --tls-cert, {listed(names)} will not trust this coordinator.", "yellow")

    def _raise_if_failed(self, coordinator: Coordinator) -> None:
        if advice := self._advice_after_failure(coordinator):
            raise FedgantError(f"{coordinator.ledger.state.failure}\n{advice}")

    def _advice_after_failure(self, coordinator: Coordinator) -> str | None:
        state = coordinator.ledger.state
        if not state.failure:
            return None
        kept = f"The last good model is {self.folder.model}. " if state.rounds_done else ""
        ways = [*ways_on(self.folder.path, state, coordinator.ledger.attendance())]
        if state.rounds_done:
            stop = shlex.join(["fedgant", "stop", as_argument(self.folder.path)])
            ways.append(f"To end with the finished rounds and score those, first run: {stop}")
        return "\n  ".join([f"{kept}The same command tries again from here.", *ways])


async def _serve_metrics(
    stack: contextlib.AsyncExitStack, coordinator: Coordinator, address: Address | None
) -> None:
    if address:
        # A run without metrics need not wait for their library.
        from fedgant.server.metrics_listener import MetricsListener

        listener = await stack.enter_async_context(MetricsListener(coordinator, address))
        say(f"Its metrics are at http://{listener.address}/metrics")


def _print_site_models(clients: Sequence[ClientOptions]) -> None:
    say("Each client's own model is in its folder, for `fedgant predict` and `evaluate`:", "bold")
    for client in clients:
        is_here = client.state and ResultsFolder(client.state).model.exists()
        say(f"  {client.name}: {client.state}{'' if is_here else ', on the node that hosted it'}")


async def _together(*jobs: Coroutine[None, None, None]) -> None:
    """Runs all to their end. The first to fail stops the others, and its error is raised."""
    try:
        async with asyncio.TaskGroup() as group:
            for job in jobs:
                group.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
