"""What the status costs with 1,000 clients and 2,000 rounds, in bytes and in CPU time."""

import asyncio
import random
import sqlite3
import time
import zlib
from contextlib import closing
from statistics import median

from benchmarks.running import scratch_folder
from benchmarks.scores.tables import print_table
from fedgant.common.config.settings import Settings
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.wire.status import read_change, read_status
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.contacts import Stated
from fedgant.server.live.folder_status import FolderStatus
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.metrics import measure
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic import events
from fedgant.server.logic.state import Charter
from fedgant.server.service.status_streams import StatusStreams
from fedgant.server.storage.folders import RunFolder

NAMES = [f"shard-{number}" for number in range(1, 1001)]
ROUNDS = 2000
_HEARTBEATS_A_SECOND = 100


def history(per_round):
    """The events of a run that is in the middle of its last round. Nothing is trained."""
    draw, start = random.Random(0), time.time() - ROUNDS
    yield events.RunStarted(at=start)
    yield from (events.ClientJoined(name=n, ticket_hash=n, samples=60) for n in NAMES)
    for number in range(1, ROUNDS + 1):
        picked = sorted(draw.sample(NAMES, per_round))
        yield events.RoundOpened(picked=picked, at=start + number - 1)
        for name in picked[:: 2 if number == ROUNDS else 1]:
            losses = (draw.uniform(0.2, 0.6),)
            diff = events.Diff(file="", size=1, norm=1, epoch_losses=losses, base_accuracy=0.5)
            yield events.DiffAccepted(name=name, round=number, diff=diff)
        if number < ROUNDS:
            yield events.RoundSealed()
            yield events.RoundClosed(model="", evaluation=None, at=start + number)


def write_run(folder, per_round):
    federation = {"clients": len(NAMES), "rounds": ROUNDS, "per_round": per_round}
    settings = Settings(federation=federation, scoring={"evidence": "none"})
    plan = Plan(
        **settings.model_dump(include={"seed", "model", "training", "audition"}),
        run_id="long",
        images=ImageSpec(classes=("a", "b"), shape=(1, 28, 28)),
        sharding=None,
        rounds=ROUNDS,
        evidence="none",
        samples_per_client=0,
    )
    folder.store.create(Charter(settings=settings, plan=plan, initial_model=""))
    texts = (event.model_dump_json() for event in history(per_round))
    with closing(sqlite3.connect(folder.store.path)) as database, database:
        rows = ((text, zlib.crc32(text.encode())) for text in texts)
        database.executemany("INSERT INTO events (json, crc) VALUES (?, ?)", rows)


def cpu(work, times=5):
    def once():
        start = time.thread_time()
        work()
        return time.thread_time() - start

    return f"{1000 * median(once() for _ in range(times)):,.0f}"


def heartbeats(ledger, names, progress):
    for name in names:
        ledger.presence.note_alive(name)
        ledger.contacts.note_heartbeat(name, Stated("CPU", progress, 1200), ledger.now())


async def one_second_of_changes(ledger, streams):
    stream = streams.watch(changes=True, member=None)
    status = read_status(pb.WatchStatusResponse.FromString(await anext(stream)).status)
    heartbeats(ledger, NAMES[:_HEARTBEATS_A_SECOND], 0.5)
    start = time.thread_time()
    response = await anext(stream)
    spent = f"{1000 * (time.thread_time() - start):,.0f}"
    await stream.aclose()
    change = pb.WatchStatusResponse.FromString(response).status
    return [f"{len(response):,}", spent, cpu(lambda: read_change(status, change))]


def rows_for(folder):
    streams = StatusStreams(ledger := Ledger(folder), feed := StatusFeed(ledger))
    heartbeats(ledger, NAMES, 0.1)

    def answer(member=None, **request):
        def ask():
            return streams.now(pb.GetStatusRequest(**request), member)

        message = ask()
        read = cpu(lambda: read_status(message, request.get("round")), 3)
        return [f"{message.ByteSize():,}", cpu(ask), read]

    yield ["The whole status", *answer()]
    yield ["The brief status", *answer(brief=True)]
    yield ["The same for a member", *answer(NAMES[0], brief=True)]
    yield ["One round", *answer(round=ROUNDS // 2)]
    yield ["A second's changes", *asyncio.run(one_second_of_changes(ledger, streams))]
    yield ["Noting 1,000 heartbeats", "", cpu(lambda: heartbeats(ledger, NAMES, 0.2)), ""]
    yield ["The metrics", "", cpu(lambda: measure(ledger, feed)), ""]
    reader = FolderStatus(folder)
    yield ["The folder, at first", "", "", cpu(lambda: reader.now(brief=True), 1)]
    yield ["The folder, again", "", "", cpu(lambda: reader.now(brief=True))]


def main():
    for per_round in (20, 100):
        with scratch_folder() as path, (folder := RunFolder(path)).claimed():
            write_run(folder, per_round)
            headings = [f"{per_round} a round", "Bytes", "Coordinator, ms", "Watcher, ms"]
            print_table(headings, [*rows_for(folder)])


if __name__ == "__main__":
    main()
