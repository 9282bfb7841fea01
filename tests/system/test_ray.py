import subprocess
from pathlib import Path

import pytest

from benchmarks.faults.namespaces import Host
from benchmarks.speed import cluster
from support.commands import QUICK, eventually, flags


@pytest.fixture(scope="module")
def nodes():
    try:
        with Host("probe").existing():
            pass
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces need root and iproute2")
    with cluster.two_nodes() as nodes:
        yield nodes


def test_a_run_on_two_nodes_outlives_a_worker_and_gives_the_same_result(nodes, launch):
    settings = QUICK | {"federation.clients": 3, "federation.rounds": 6}
    output = cluster.run_with_a_kill(*nodes, "on-ray", settings)
    assert f"It listens on {cluster.HEAD}:" in output
    assert ", with TLS\n" in output
    assert output.count("has died, and Ray is starting another") == 1
    assert "Traceback" not in output
    eventually(lambda: not any(map(cluster.workers_on, nodes)), patience=30)
    launch("run", "--out=here", "--workers=1", "--device=cpu", *flags(settings)).finish()
    assert cluster.outcome(Path("on-ray")) == cluster.outcome(Path("here"))


def test_the_coordinator_needs_no_gpu_and_stops_cleanly_on_sigterm(nodes, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with cluster.run_from(nodes[0], "run", QUICK, "cuda") as run:
        assert any(line.startswith("The coordinator runs on cpu") for line in run.stdout)
        # Ray's own handler would take this signal for a crash.
        run.terminate()
        assert run.stdout.read().endswith("the same command resumes it.\nStopped.\n")
        assert run.wait() == 1
