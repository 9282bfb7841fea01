"""The coordinator's disk really fills, at each stage of a run, and nothing is lost."""

import subprocess
from pathlib import Path

import pytest

from fedgant.server.storage.folders import RunFolder
from support.commands import QUICK, eventually, flags, free_port
from support.datasets import write_npz

SETTINGS = QUICK | {"data.train": "images.npz", "data.shape": "[1,8,8]", "scoring.gant.steps": 2}
# A second round would free as much space as scoring takes.
SETTINGS |= {"federation.rounds": 1}


@pytest.fixture
def resize():
    Path("disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk := Path("disk").absolute()]
    if subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield lambda kb: subprocess.check_call(["mount", "-o", f"remount,size={kb}k", disk])
    subprocess.check_call(["umount", "--lazy", disk])


def test_a_full_disk_stops_the_run_cleanly_and_resumably(resize, launch):
    write_npz("images.npz", bag=40, sneaker=40)

    def federation(out):
        address = f"127.0.0.1:{free_port()}"
        join = ["join", address, "--share-samples", "--data-root=."]
        clients = [launch(*join, f"--name=shard-{number}") for number in (1, 2)]
        return ["serve", f"--out={out}", f"--listen={address}", *flags(SETTINGS)], clients

    launch(*federation("roomy")[0]).finish()
    serve, clients = federation("disk/run")
    folder, phases = RunFolder(Path("disk/run")), set()
    for kilobytes in range(4, 4000, 120):
        resize(kilobytes)
        coordinator = launch(*serve)
        eventually(lambda coordinator=coordinator: coordinator.code is not None)
        if coordinator.code == 0:
            break
        last_line = coordinator.finish(code=1).splitlines()[-1]
        assert last_line.startswith("Error: The disk is full")
        assert not list(folder.path.rglob("*.partial"))
        phases.add(folder.store.load().phase if folder.holds_run else "not started")
    assert phases >= {"not started", "joining", "training", "scoring"}
    assert folder.model.read_bytes() == Path("roomy/model.safetensors").read_bytes()
    for client in clients:
        client.finish()
