"""What the coordinator keeps of a cut upload, who may go on with it, and when it is deleted."""

import asyncio
import threading
import zlib
from contextlib import aclosing
from pathlib import Path

import grpc
import pytest

from fedgant.common.files import sha256
from fedgant.common.tensors.state_dicts import encode
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server import coordinator as main_loop
from fedgant.server.live import ledger, transfers
from fedgant.server.service import validation
from support import wire
from support.commands import eventually
from support.wire import code_of, coordinator

Code = grpc.StatusCode
SMALL = {"model": "support.models:linear", "federation.rounds": 3}
PIECE = 1000


def parts(client, task, content, start=0, end=None, digest=None):
    header = {
        "ticket": client.ticket,
        "run_id": client.run_id,
        "round": task.round,
        "base_model": task.model,
        "size": len(content),
        "epoch_losses": [1.0],
        "start": {"sha256": digest or sha256(content), "offset": start},
    }
    yield pb.PushDiffRequest(header=header)
    for at in range(start, len(content) if end is None else end, PIECE):
        data = content[at : at + PIECE]
        yield pb.PushDiffRequest(chunk={"data": data, "crc32": zlib.crc32(data)})


def push(client, *arguments, **options):
    response = client.stub.PushDiff(parts(client, *arguments, **options), 30)
    return pb.Verdict.Outcome.Name(response.verdict.outcome)


def cut(client, task, content, start, end):
    assert code_of(lambda: push(client, task, content, start, end)) == Code.DATA_LOSS


def held(client):
    uploads = client.stub.GetUploads(pb.GetUploadsRequest(ticket=client.ticket)).uploads
    return {upload.sha256: upload.offset for upload in uploads}


def litter():
    return sorted(Path("run").rglob("*.partial"))


def begin(served):
    a, b = served.seat("a"), served.seat("b")
    task = a.await_task("TRAIN", 1)
    return a, b, task, encode(a.filled(task, 1))


def test_an_upload_goes_on_after_a_cut_and_a_restart_even_in_a_reused_file():
    with coordinator(SMALL) as served:
        a, b, task, diff = begin(served)
        for number in (1, 2):
            task = a.await_task("TRAIN", number)
            assert {one.push(task, one.filled(task, number)) for one in (a, b)} == {"ACCEPTED"}
        task = a.await_task("TRAIN", 3)
        eventually(litter)
        cut(a, task, diff, 0, 2000)
        cut(a, task, diff, 2000, 3000)
        # It is written over a spent diff, so its size says nothing.
        assert served.folder.blobs.upload_path("a", "diff").stat().st_size == len(diff)
    assert {file.stat().st_mode & 0o777 for file in litter()} == {0o600}
    with coordinator(SMALL) as served:
        a = served.seat("a")
        assert held(a) == {sha256(diff): 3000}
        assert push(a, task, diff, 3000) == "ACCEPTED"
        assert served.folder.blobs.checked(sha256(diff)).read_bytes() == diff
        assert (held(a), litter(), list(served.status().ignored)) == ({}, [], [])
    assert (
        f"client=a Resuming an upload at byte 3,000 of {len(diff):,}"
        in served.folder.log.read_text()
    )


def test_only_its_own_client_goes_on_with_a_file_and_only_with_the_same_file():
    with coordinator(SMALL) as served:
        a, b, task, diff = begin(served)
        other = encode(a.filled(task, 2))
        cut(a, task, diff, 0, 2000)
        assert held(b) == {}
        for client, content, start in ((b, diff, 2000), (a, other, 2000), (a, diff, 2001)):
            cut(client, task, content, start, None)
            assert held(a) == {sha256(diff): 2000}
        assert code_of(lambda: push(a, task, diff, digest="../x")) == Code.INVALID_ARGUMENT
        # The rest of another file, under the first one's hash.
        assert code_of(lambda: push(a, task, other, 2000, digest=sha256(diff))) == Code.DATA_LOSS
        assert (held(a), litter(), list(served.status().rounds[0].reported)) == ({}, [], [])
        cut(a, task, diff, 0, 2000)
        cut(a, task, other, 0, 1000)
        assert (held(a), len(litter())) == ({sha256(other): 1000}, 2)
        assert push(a, task, other, 500) == "ACCEPTED"


@pytest.mark.parametrize("damage", ["changed", "shortened", "note"])
def test_a_damaged_part_costs_one_fresh_upload(damage):
    with coordinator(SMALL) as served:
        a, _, task, diff = begin(served)
        cut(a, task, diff, 0, 2000)
        note, part = litter()
        if damage == "note":
            note.write_text("nonsense")
        else:
            part.write_bytes(bytes(2000 if damage == "changed" else 10))
        cut(a, task, diff, 2000, None)
        assert held(a) == {}
        assert push(a, task, diff) == "ACCEPTED"
        assert litter() == []


def test_a_new_upload_takes_over_from_one_whose_connection_has_died_without_a_word():
    def silent(requests):
        yield from requests
        is_over.wait(60)

    is_over = threading.Event()
    with coordinator(SMALL) as served:
        a, _, task, diff = begin(served)
        dead = a.stub.PushDiff.future(silent(parts(a, task, diff, 0, 4000)))
        eventually(lambda: held(a) == {sha256(diff): 4000})
        assert push(a, task, diff, 4000) == "ACCEPTED"
        assert (dead.exception(30).code(), list(served.status().ignored)) == (Code.DATA_LOSS, [])
        is_over.set()


def test_a_cut_after_the_last_byte_does_not_lose_the_file(monkeypatch):
    def slowly(*arguments):
        is_checking.set()
        may_go_on.wait(60)
        return check(*arguments)

    is_checking, may_go_on, check = threading.Event(), threading.Event(), validation.check_diff
    monkeypatch.setattr(validation, "check_diff", slowly)
    with coordinator(SMALL) as served:
        a, _, task, diff = begin(served)
        call = a.stub.PushDiff.future(parts(a, task, diff))
        is_checking.wait(60)
        call.cancel()
        assert held(a) == {sha256(diff): len(diff)}
        may_go_on.set()
        eventually(lambda: served.status().rounds[0].reported == ["a"], patience=30)
        eventually(lambda: not litter(), patience=30)


def test_a_part_is_deleted_once_its_task_is_over():
    changes = {"federation.rounds": 1, "federation.quorum": 1, "federation.round_timeout": 1}
    with coordinator(SMALL | changes) as served:
        a, b, task, diff = begin(served)
        cut(a, task, diff, 0, 2000)
        assert (push(b, task, diff), len(litter())) == ("ACCEPTED", 2)
        a.await_task("COLLECT")
        assert (held(a), litter()) == ({}, [])


def test_a_cut_transfer_shows_in_the_status_and_is_waited_for_at_the_end(monkeypatch):
    def keep(*arguments, **options):
        live.append(main_loop.Coordinator(*arguments, **options))
        return live[0]

    def awaited_after(seconds):
        return live[0]._awaited_at_the_end(seconds)

    live, model = [], "support.models:larger_than_a_message"
    monkeypatch.setattr(wire, "Coordinator", keep)
    with coordinator({"model": model, "federation.rounds": 1}) as served:
        a, b, task, diff = begin(served)
        cut(a, task, diff, 0, 3000)
        shown = served.status().clients[0]
        assert (shown.state, shown.task_progress) == ("uploading", 3000 / len(diff))
        assert {one.push(task, diff) for one in (a, b)} == {"ACCEPTED"}
        final = a.await_task("COLLECT").model

        async def take_one_chunk():
            request = pb.PullModelRequest(ticket=a.ticket, model=final)
            async with aclosing(live[0].servicer._downloads.model(request, "a")) as responses:
                await anext(responses)

        asyncio.run(take_one_chunk())
        assert served.status().clients[0].state == "downloading"
        monkeypatch.setattr(ledger, "SILENCE_SECONDS", 0)
        monkeypatch.setattr(main_loop, "RETURN_SECONDS", 0)
        # Both have fallen silent, and may not know yet that their link has failed.
        assert awaited_after(100) == ["a", "b"]
        live[0].ledger.presence.note_lost("b")
        assert [awaited_after(seconds) for seconds in (100, 4000, 4300)] == [["a"], ["a"], []]
        monkeypatch.setattr(transfers, "RESUME_SECONDS", 0)
        assert awaited_after(4000) == []
