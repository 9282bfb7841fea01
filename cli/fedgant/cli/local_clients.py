"""The client processes of `fedgant run`."""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import TypeAdapter

from fedgant.client.options import ClientOptions
from fedgant.common.data.own import open_site, site_name
from fedgant.common.dialling import Destination
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.model_names import is_factory
from fedgant.common.names import shard_name, unused_name
from fedgant.common.network import Address
from fedgant.server.logic.state import State

_LOG_LINES_SHOWN = 5


def client_options(
    state: State,
    data_root: Path | None,
    sites: Sequence[Path],
    address: Address,
    device: str,
    parent: Path,
) -> list[ClientOptions]:
    """Names are given here and not by order of arrival, because the seeds derive from them."""
    model = state.settings.model
    names: list[str] = []
    for index in range(state.settings.federation.clients):
        names.append(unused_name(site_name(sites[index]) if sites else shard_name(index), names))
    return [
        ClientOptions(
            coordinator=Destination(address),
            name=name,
            data=sites[index] if sites else None,
            data_root=data_root,
            # The user who runs the coordinator already holds all of this data.
            share_samples=True,
            max_epsilon=state.charter.plan.epsilon,
            model=model if is_factory(model) else None,
            device=device,
            state=parent / str(index + 1),
        )
        for index, name in enumerate(names)
    ]


def check_data_is_unchanged(state: State, clients: Sequence[ClientOptions], run: Path) -> None:
    """The coordinator would refuse such a client too, but with advice meant for `fedgant join`."""
    plan = state.charter.plan
    for options in clients:
        if options.data and (earlier := state.clients.get(options.name or "")):
            images = open_site(options.data, plan.images).load()
            if images.fingerprint(plan.run_id) != earlier.fingerprint:
                raise InputError(
                    f"{options.data} has changed since the run in {run} began. Restore it to "
                    "resume the run, or start a new one with --out NEW_FOLDER."
                )


async def run_clients(clients: Sequence[ClientOptions], may_fail: Callable[[], bool]) -> None:
    """Returns when all have ended. If one fails, or this is cancelled, none is left running."""
    processes: dict[asyncio.Task[int], tuple[ClientOptions, asyncio.subprocess.Process]] = {}
    try:
        for options in clients:
            process = await _start(options)
            processes[asyncio.create_task(process.wait())] = options, process
        running = set(processes)
        while running:
            ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            for task in ended:
                if task.result() and not may_fail():
                    raise _failure(processes[task][0], task.result())
    finally:
        for _, process in processes.values():
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        await asyncio.gather(*processes)


def _log_path(options: ClientOptions) -> Path:
    assert options.state
    return options.state / "client.log"


async def _start(options: ClientOptions) -> asyncio.subprocess.Process:
    log_path = _log_path(options)
    log_path.parent.mkdir(parents=True, exist_ok=True)
    with log_path.open("ab") as log:
        # -P keeps the user's files off the import path. In a process group of its own, the
        # client is spared Ctrl-C, and is stopped from here.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "fedgant.cli.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    assert process.stdin
    process.stdin.write(TypeAdapter(ClientOptions).dump_json(options) + b"\n")
    return process


def _failure(options: ClientOptions, code: int) -> FedgantError:
    log_path = _log_path(options)
    if code < 0:
        return FedgantError(
            f"The client {options.name} was killed by signal {-code}, perhaps for lack of memory."
        )
    tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
    cause = tail.rpartition("\nError: ")[2].removeprefix("Error: ")
    kind = InputError if code == InputError.exit_code else FedgantError
    return kind(f"The client {options.name} stopped (see {log_path}): {cause}")
