"""Each system as a coordinator and its client processes, with training replaced by a nudge."""

import gc
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from benchmarks.faults.processes import FORKS
from benchmarks.running import CACHE, fedgant_command
from benchmarks.speed import meters
from benchmarks.speed.environments import variables_for
from fedgant.client.options import ClientOptions
from fedgant.common.process import keep_freed_memory
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address

_PROCESSES = 10
"""Beyond that many, clients share processes, as with `fedgant run --workers`."""
PEERS = Path(__file__).with_name("peers")
_WEIGHTS = CACHE / "resnet18.npz"
_SAVE_WEIGHTS = """
import sys, numpy, torchvision
numpy.savez(sys.argv[1], **torchvision.models.resnet18(num_classes=10).state_dict())
"""


@contextmanager
def started(command, **options):
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            # Ray and NVFlare start processes that would outlive their parent.
            for pid in meters.family(process.pid) if process.poll() is None else []:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def await_port(port, coordinator):
    while coordinator.poll() is None:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.1)
    raise RuntimeError(f"{coordinator.args} ended with {coordinator.returncode}")


def _weights():
    if not _WEIGHTS.exists():
        CACHE.mkdir(exist_ok=True)
        subprocess.check_call([sys.executable, "-c", _SAVE_WEIGHTS, _WEIGHTS])
    return _WEIGHTS


@contextmanager
def _peer(program, clients, rounds, *more, **options):
    port = free_port()
    serve = [*program, "serve", port, clients, rounds, _weights(), *more]
    with started(serve, stdout=subprocess.PIPE, **options) as coordinator, ExitStack() as stack:
        await_port(port, coordinator)
        for _ in range(clients):
            stack.enter_context(started([*program, "join", port, rounds, _WEIGHTS], **options))
        yield coordinator


def bare(folder, clients, rounds):
    return _peer([sys.executable, PEERS / "bare.py"], clients, rounds)


def durable(folder, clients, rounds):
    return _peer([sys.executable, PEERS / "bare.py"], clients, rounds, folder)


def flower(folder, clients, rounds):
    env, program = variables_for("flower", folder), ["python", PEERS / "flower.py"]
    return _peer(program, clients, rounds, env=env, stderr=subprocess.DEVNULL)


def flower_secagg(shares, folder, clients, rounds, images=0):
    command = ["python", PEERS / "flower_secagg.py", clients, rounds, shares, images]
    env = variables_for("flower", folder)
    return started(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def nvflare(folder, clients, rounds):
    command = ["python", PEERS / "flare.py", clients, rounds, _weights(), folder]
    return started(command, env=variables_for("nvflare", folder), stdout=subprocess.PIPE)


@contextmanager
def fedgant(folder, clients, rounds, settings=(), *flags, prepare=None, images=0):
    """The real `serve`, and real clients with sixteen images of noise each.

    `prepare` is called first in each of the clients' processes. With a number of `images`, the
    clients really train on so many.
    """
    address = Address("127.0.0.1", free_port())
    settings = {
        "model": "resnet18",
        "data.name": "custom",
        "data.classes": 10,
        "federation.clients": clients,
        "federation.rounds": rounds,
        "scoring.evidence": "none",
    } | dict(settings)
    serve = fedgant_command("serve", folder / "run", settings, f"--listen={address}", *flags)
    options = [
        _client(folder / str(index), address, index, images or 16) for index in range(clients)
    ]
    with started(serve, stdout=subprocess.PIPE) as coordinator, ExitStack() as stack:
        coordinator.address = address
        for index in range(min(_PROCESSES, clients)):
            worker = FORKS.Process(
                target=_host, args=[options[index::_PROCESSES], prepare, bool(images)], daemon=True
            )
            worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
        yield coordinator


def _client(state, address, seed, images=16):
    x = np.random.default_rng(seed).integers(256, size=(images, 32, 32, 3), dtype=np.uint8)
    np.savez(data := state.with_suffix(".npz"), x=x, y=np.arange(images) % 10)
    return ClientOptions(
        Destination(address), data=data, share_samples=True, device="cpu", state=state, wait=600
    )


def _host(clients, prepare, trains=False):
    from fedgant.client.client_pool import ClientPool
    from fedgant.client.training import trainer

    def nudge(classifier, data, settings, seed, *_, **__):
        # Each client's own amount, or the diffs would be stored as one file.
        amount = 1e-6 * (1 + seed / 2**32)
        for tensor in classifier.model.state_dict().values():
            if tensor.is_floating_point():
                tensor += amount
        yield 1.0

    if not trains:
        trainer.train = nudge
        trainer.Trainer._accuracy_on = lambda *_: 0.5
    if prepare:
        prepare()
    keep_freed_memory()
    gc.freeze()
    ClientPool(clients).wait()
