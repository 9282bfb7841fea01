import os

import pytest

from fedgant.cli.workers.placement import Placement, place, suitable_workers
from fedgant.common.errors import InputError


@pytest.mark.parametrize(
    ("cluster", "asked", "clients", "threads", "device", "expected"),
    [
        ([(4, 0), (3, 0)], None, 100, 1, "auto", Placement(7, 1, 0)),
        ([(5, 0), (3, 0)], None, 100, 2, "auto", Placement(3, 2, 0)),
        ([(4, 0)], 9, 2, 1, "auto", Placement(2, 1, 0)),
        ([(16, 2), (8, 0)], None, 100, 1, "auto", Placement(8, 1, 0.25)),
        ([(16, 2), (8, 0)], None, 100, 1, "cpu", Placement(24, 1, 0)),
        ([(16, 2)], 5, 100, 1, "cuda", Placement(5, 1, 0.3333)),
        ([(16, 2)], None, 2, 1, "cuda", Placement(2, 1, 1)),
        ([(1, 4), (8, 1)], 6, 100, 1, "cuda", Placement(6, 1, 0.2)),
    ],
)
def test_placement_by_hand(cluster, asked, clients, threads, device, expected):
    assert place(cluster, asked, clients, threads, device) == expected


@pytest.mark.parametrize(
    ("asked", "device", "message"),
    [
        (3, "cpu", "has room for 2 workers with 1 CPU each, and the run needs 3"),
        (None, "cuda", "room for 0 workers with 1 CPU and a part of a GPU each"),
        (None, "cuda:1", "Ray chooses each worker's GPU"),
    ],
)
def test_workers_that_would_wait_for_ever_are_refused(asked, device, message):
    with pytest.raises(InputError, match=message):
        place([(2, 0)], asked, 10, 1, device)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "threads", "workers"),
    [(8, 64, 1, 8), (8, 64, 3, 2), (8, 7, 1, 3), (2, 1, 4, 1)],
)
def test_the_default_suits_the_cores_and_the_memory(
    cores, gigabytes, threads, workers, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": gigabytes, "SC_PAGE_SIZE": 1 << 30}.get)
    assert suitable_workers(threads, "cpu") == workers
