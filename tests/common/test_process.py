import os
import sys
from pathlib import Path

import pytest

from fedgant.cli import main
from fedgant.cli.workers.placement import suitable_workers
from fedgant.common import process

GIB = 1 << 30


@pytest.fixture
def machine(monkeypatch):
    """One of 64 cores and 256 GiB, whose cgroups are files in the test's folder."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GIB}.get)
    monkeypatch.setattr(process, "_OWN_CGROUPS", Path("own"))
    monkeypatch.setattr(process, "_CGROUP_ROOT", Path())

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000", "memory.max": "max"}, 64),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"own": "0::/", "cpu.max": "9900000 100000", "memory.max": 9 * GIB}, 4),
        ({"own": "0::/job/step", "job/cpu.max": "500 100", "job/step/cpu.max": "max 100"}, 5),
        ({"own": "0::/job", "other/cpu.max": "500 100"}, 64),
        ({"own": "2:cpu,cpuacct:/a", "cpu/cpu.cfs_quota_us": 20, "cpu/cpu.cfs_period_us": 10}, 2),
        ({"own": "2:cpu:/", "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 10}, 64),
        ({"own": "4:memory:/a\n0::/", "memory/a/memory.limit_in_bytes": GIB}, 1),
    ],
)
def test_the_workers_fit_the_limits_of_a_container_or_job(machine, files, workers):
    machine(files)
    assert suitable_workers(1, "cpu") == workers


def test_so_do_the_threads_of_a_command(machine, monkeypatch):
    machine({"own": "0::/", "cpu.max": "200000 100000"})
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "argv", ["fedgant", "--version"])
    with pytest.raises(SystemExit):
        main.main()
    assert os.environ["OMP_NUM_THREADS"] == "2"
