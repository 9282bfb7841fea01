"""Many clients in one process: what they share, and that it changes no result."""

import asyncio
import itertools
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedgant.client import connection as connection_module
from fedgant.client.client_pool import ClientPool
from fedgant.client.connection import Connection, SharedChannel
from fedgant.client.options import ClientOptions
from fedgant.client.sent_log import SentLog
from fedgant.common.data import partitions
from fedgant.common.errors import FedgantError
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server import coordinator as coordinator_module
from fedgant.server.free_riders import sketches
from fedgant.server.live import ledger
from fedgant.server.service import sessions
from fedgant.server.service.servicer import Servicer
from support.clients import take_part
from support.commands import eventually
from support.wire import coordinator

NAMES = ["shard-1", "shard-2", "shard-3"]
SHARDS = {
    "data.name": "demo",
    "data.limit": 120,
    "federation.clients": len(NAMES),
    "federation.rounds": 2,
    "scoring.evidence": "none",
}


def options(destination, name):
    return ClientOptions(destination, name, device="cpu", state=Path(name).absolute())


def test_a_pool_dials_splits_and_pulls_the_report_once_and_each_shows_its_own_invite(monkeypatch):
    calls = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.update([name]) or real(*given))

    with coordinator(base=SHARDS) as served:
        clients = [options(served.invite(name), name) for name in NAMES]
        count(Destination, "dial")
        count(partitions, "split")
        count(Connection, "pull_report")
        (pool := ClientPool(clients)).wait()
        pool.stop()
    assert calls == {"dial": 1, "split": 1, "pull_report": 1}
    for name in NAMES:
        assert Path(name, "report.json").read_bytes() == served.folder.report.read_bytes()


def test_a_pool_has_few_calls_open_at_once_and_heartbeats_are_not_among_them(monkeypatch):
    monkeypatch.setattr(connection_module, "_CALLS_AT_ONCE", 1)
    real, open_calls, most = Servicer.Join, [], []

    async def join(*given):
        open_calls.append(1)
        await asyncio.sleep(0.2)
        most.append(len(open_calls))
        open_calls.pop()
        return await real(*given)

    monkeypatch.setattr(Servicer, "Join", join)
    # A heartbeat that held the only turn would keep the others from joining.
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 1000)
    with coordinator(base=SHARDS) as served:
        (pool := ClientPool([options(Destination(served.address), n) for n in NAMES])).wait()
        pool.stop()
    assert most == [1, 1, 1]


def test_clients_in_a_pool_train_what_they_would_alone():
    with coordinator(base=SHARDS) as served:
        (pool := ClientPool([options(Destination(served.address), n) for n in NAMES])).wait()
        pool.stop()
    Path("alone").mkdir()
    with chdir("alone"), coordinator(base=SHARDS) as alone, ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda n: take_part(alone.address, name=n, state=Path(n)), NAMES))
    assert alone.folder.model.read_bytes() == served.folder.model.read_bytes()


def test_a_client_that_ends_is_gone_at_once_and_leaves_the_shared_channel_open():
    with coordinator(base=SHARDS) as served, ThreadPoolExecutor(1) as threads:
        shared = SharedChannel(destination := Destination(served.address))
        leaving, staying = (
            Connection(destination, 5, SentLog(destination, None), shared) for _ in "ab"
        )
        for connection in leaving, staying:
            connection.join(connection.get_plan().plan.run_id, None, None)
        waiting = leaving.next_task(pb.Task()).task
        answered = leaving._heartbeat

        def beat():
            while True:
                leaving.next_task(waiting)

        heartbeat = threads.submit(beat)
        eventually(lambda: leaving._heartbeat is not answered)
        staying.get_plan()
        leaving.close()
        with pytest.raises(FedgantError, match="connection is closed"):
            heartbeat.result()
        assert staying.next_task(pb.Task()).task == waiting
        eventually(lambda: [c.connected for c in served.status().clients] == [False, True], 15)
        shared.channel.close()


def test_the_longer_heartbeat_of_a_runs_own_crowd_does_not_count_as_silence(monkeypatch):
    monkeypatch.setattr(coordinator_module, "MANY_CLIENTS", 1)
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 0)
    monkeypatch.setattr(ledger, "SILENCE_SECONDS", 0)
    with coordinator() as served:
        client = served.seat("a")
        request = pb.NextTaskRequest(ticket=client.ticket, known=client.await_task("WAIT"))
        held = served.stub.NextTask.future(request)
        for _ in range(3):
            assert served.status().clients[0].connected
        assert held.cancel()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts a thread's wakings")
def test_a_heartbeat_sleeps_until_it_is_answered(monkeypatch):
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 1000)
    with coordinator() as served, ThreadPoolExecutor(1) as threads:
        destination = Destination(served.address)
        connection = Connection(destination, 5, SentLog(destination, None))
        connection.ticket = served.seat("a").ticket
        status = Path(f"/proc/self/task/{threads.submit(threading.get_native_id).result()}/status")
        heartbeat = threads.submit(connection.next_task, connection.next_task(pb.Task()).task)

        def sleeps():
            before = re.findall(r"ctxt_switches.*", status.read_text())
            time.sleep(0.5)
            return re.findall(r"ctxt_switches.*", status.read_text()) == before

        try:
            eventually(sleeps, 10)
        finally:
            served.seat("b")
        assert heartbeat.result().task.kind == pb.Task.TRAIN
        connection.close()


@pytest.mark.parametrize(("cost", "poll", "rounds"), [(0, 999, 1), (999, 999, 0), (999, 0.05, 1)])
def test_events_gather_after_a_costly_look_but_for_no_longer_than_a_poll(
    cost, poll, rounds, monkeypatch
):
    clock = SimpleNamespace(thread_time=itertools.count(0, cost).__next__, monotonic=time.monotonic)
    monkeypatch.setattr(coordinator_module, "time", clock)
    monkeypatch.setattr(coordinator_module, "_POLL_SECONDS", poll)
    with coordinator() as served:
        client, _ = served.seat("a"), served.seat("b")
        client.await_task("TRAIN" if rounds else "WAIT", rounds)
        assert len(served.folder.store.load().rounds) == rounds


def test_a_rounds_sketches_are_opened_once_and_not_for_each_client(monkeypatch):
    real, opened = sketches.safe_open, []
    monkeypatch.setattr(sketches, "safe_open", lambda *given: opened.append(1) or real(*given))
    scored = {"scoring.evidence": "samples", "audition.epochs": 1, "scoring.gant.steps": 1}
    with coordinator(base=SHARDS | scored) as served:
        clients = [options(Destination(served.address), name) for name in NAMES]
        (pool := ClientPool([replace(client, share_samples=True) for client in clients])).wait()
        pool.stop()
    assert len(served.folder.store.load().rounds[1].inspections) == len(NAMES)
    assert len(opened) == 1
