"""The workers of a run on this machine."""

import asyncio
import contextlib
import pickle
import sys
from collections.abc import Sequence
from pathlib import Path

from fedgant.client.client_pool import ClientPool
from fedgant.client.options import ClientOptions
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import close_to_others, for_owner_alone
from fedgant.common.wire.network import Address
from fedgant.server.coordinator import Coordinator
from fedgant.server.listener import Listener
from fedgant.server.storage.folders import RunFolder


class LocalWorkers:
    """Hosts the clients in processes on this machine."""

    def __init__(self, count: int) -> None:
        self.count = count

    def listener(self, coordinator: Coordinator) -> Listener:
        return Listener(coordinator, Address("127.0.0.1", 0), "anyone", None)

    async def run(self, pools: Sequence[Sequence[ClientOptions]], folder: RunFolder) -> None:
        """Runs a process for each pool. If one fails, or this is cancelled, all are ended."""
        folder.clients.mkdir(exist_ok=True)
        processes: dict[asyncio.Task[int], tuple[Path, asyncio.subprocess.Process]] = {}
        try:
            for index, pool in enumerate(pools):
                log = folder.clients / f"worker-{index + 1}.log"
                process = await _start(index, pool, log)
                processes[asyncio.create_task(process.wait())] = log, process
            running = set(processes)
            while running:
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in ended:
                    if task.result():
                        raise _failure(processes[task][0], task.result())
        finally:
            for _, process in processes.values():
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
            await asyncio.gather(*processes)


class InProcessWorker(LocalWorkers):
    """Hosts the clients in this process, for objects that no other process could import."""

    def __init__(self) -> None:
        super().__init__(1)

    async def run(self, pools: Sequence[Sequence[ClientOptions]], folder: RunFolder) -> None:
        pool = ClientPool(pools[0])
        try:
            await asyncio.to_thread(pool.wait)
        finally:
            await asyncio.to_thread(pool.stop)


async def _start(
    index: int, pool: Sequence[ClientOptions], log_path: Path
) -> asyncio.subprocess.Process:
    close_to_others([log_path])
    with open(log_path, "wb", opener=for_owner_alone) as log:
        # -P keeps the user's files off the import path. In a process group of its own, the
        # worker is spared Ctrl-C, and is stopped from here.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "fedgant.cli.workers.process"),
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            process_group=0,
        )
    assert process.stdin
    process.stdin.write(pickle.dumps((index, pool)))
    return process


def _failure(log: Path, code: int) -> FedgantError:
    if code < 0:
        return FedgantError(
            f"A worker was killed by signal {-code}, perhaps for lack of memory. Fewer --workers "
            "need less."
        )
    _, is_explained, cause = log.read_text(errors="replace").rpartition("\nError: ")
    kind = InputError if code == InputError.exit_code else FedgantError
    return kind(cause.strip() if is_explained else f"A worker stopped with code {code}. See {log}.")
