import asyncio
from collections import Counter
from pathlib import Path

import pytest

from fedgant.common.wire.status import from_message
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic import status
from fedgant.server.service import status_streams
from fedgant.server.stop_requests import request_stop
from fedgant.server.storage.folders import RunFolder
from support.states import joined, new_run
from support.wire import coordinator

ROUNDS = 12
LONG = {"federation.clients": 1, "federation.rounds": ROUNDS + 5}


@pytest.fixture
def built(monkeypatch):
    """How often the status of each round has been worked out."""
    counts, real = Counter(), status.round_status

    def counting(state, round_):
        counts[round_.number] += 1
        return real(state, round_)

    monkeypatch.setattr(status, "round_status", counting)
    return counts


def train(client, numbers):
    for number in numbers:
        task = client.await_task("TRAIN", number)
        client.push(task, client.filled(task, 0))
    client.await_task("TRAIN", number + 1)


def watch(served):
    stream = served.stub.WatchStatus(pb.WatchStatusRequest(), timeout=120)
    next(stream)
    return stream


def test_watchers_share_each_message_and_no_closed_round_is_worked_out_again(built, monkeypatch):
    made, real = [], status_streams.to_message
    monkeypatch.setattr(status_streams, "to_message", lambda s: made.append(s) or real(s))
    with coordinator(LONG) as served:
        train(client := served.seat("a"), range(1, ROUNDS))
        streams = [watch(served) for _ in range(20)]
        built.clear(), made.clear()
        train(client, [ROUNDS])
        request_stop(served.folder, at_once=True)
        received = [[response.status for response in stream] for stream in streams]
        assert min(built) == ROUNDS
        assert len(made) < sum(map(len, received)) / 5
        whole = status.run_status(served.folder.store.load(), 0)
    for messages in received:
        assert messages[-1].phase == "done"
        assert from_message(messages[-1]).rounds == whole.rounds
        assert len(whole.rounds) == ROUNDS


def test_the_end_of_a_run_is_not_held_back_by_the_limit_on_traffic(monkeypatch):
    monkeypatch.setattr(status_streams, "_BYTES_PER_SECOND", 0.01)
    with coordinator(LONG) as served:
        stream = watch(served)
        client = served.seat("a")
        assert next(stream).status.clients
        train(client, [1, 2, 3])
        request_stop(served.folder, at_once=True)
        assert [response.status.phase for response in stream] == ["done"]


def test_a_watcher_that_is_stuck_costs_nothing_and_then_gets_a_whole_status(monkeypatch):
    made, real = [], status_streams.to_message
    monkeypatch.setattr(status_streams, "to_message", lambda s: made.append(s) or real(s))
    with (folder := RunFolder(Path("run"))).claimed():
        folder.store.create(new_run().charter)

    async def fall_behind():
        feed = StatusFeed(ledger := Ledger(folder))
        streams = status_streams.StatusStreams(ledger, feed)
        stuck, quick = (streams.watch(True, None) for _ in range(2))
        await anext(stuck), await anext(quick)
        made.clear()
        for name in "abc":
            ledger.record(joined(name))
            change = pb.WatchStatusResponse.FromString(await anext(quick))
            assert (change.is_change, [c.name for c in change.status.clients]) == (True, [name])
        assert len(made) == 3
        return pb.WatchStatusResponse.FromString(await anext(stuck))

    whole = asyncio.run(fall_behind())
    assert (whole.is_change, len(whole.status.clients)) == (False, 3)
