"""The real client on a link that keeps dropping, and with either side killed in mid-transfer."""

import contextlib
import io
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest

from benchmarks.faults.middlebox import Middlebox
from fedgant.client import retries
from fedgant.client.connection import Connection
from fedgant.client.sent_log import SentLog
from fedgant.client.state_folder import StateFolder
from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256
from fedgant.common.wire import chunks
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.network import Address
from fedgant.common.wire.resume_note import ResumeNote
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.commands import eventually, flags, free_port
from support.datasets import write_npz
from support.impostor import Impostor
from support.wire import OWN_DATA, coordinator

MODEL = "support.models:larger_than_a_message"
ALONE = {"model": MODEL, "federation.clients": 1, "federation.rounds": 1, "training.lr": 0.001}


@contextlib.contextmanager
def link_to(port):
    box = Middlebox(("127.0.0.1", port), bits_per_second=200e6)
    with box.listening(socket.create_server(("127.0.0.1", 0))) as near:
        yield box, Address("127.0.0.1", near)


def drop_after_each(box, size):
    def count():
        if box.up.carried + box.down.carried > size * (len(drops) + 1):
            drops.append(box.drop())

    box.on_carry, drops = count, []


def whats(folder="state"):
    return [line.split("\t")[2] for line in Path(folder, "sent.log").read_text().splitlines()]


@pytest.fixture
def site():
    return write_npz("site.npz", bag=9, trouser=9)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_MAX_PAUSE_SECONDS", 0.01)


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize(
    ("changes", "upload"),
    [
        (
            {"federation.rounds": 2, "training.scaffold": True},
            "Its changes to the model in round 2",
        ),
        (
            {"scoring.method": "retraining", "scoring.folds": 1, "evaluation.holdout": 0.3},
            "A model trained on its data alone, for fold 1",
        ),
    ],
)
def test_a_run_finishes_on_a_link_that_never_stays_up_for_a_whole_file(site, changes, upload):
    changes = ALONE | changes | {"compression.model": "8-bit", "compression.diffs": "8-bit"}
    with coordinator(changes) as served, link_to(served.address.port) as (box, address):
        drop_after_each(box, 1_000_000)
        said = take_part(address, data=site, model=MODEL, epochs=1, share_models=True)
        assert not served.status().ignored
    assert Path("state/model.safetensors").read_bytes() == served.folder.model.read_bytes()
    assert said.count("Round 1/") == 1
    assert any(what.startswith(f"{upload} (resumed at byte") for what in whats())
    assert not list(Path().rglob("*.partial"))


@pytest.mark.usefixtures("no_pauses")
def test_a_copy_of_a_damaged_file_resumes_too(site):
    with (
        coordinator(ALONE | {"federation.clients": 2}) as served,
        link_to(served.address.port) as (box, address),
        ThreadPoolExecutor() as pool,
    ):
        other = served.seat("a")
        client = pool.submit(take_part, address, data=site, model=MODEL, epochs=1, name="b")
        task = other.await_task("TRAIN", 1)
        eventually(lambda: served.status().rounds[0].reported)
        served.folder.blobs.path(served.folder.store.load().rounds[0].diffs["b"].file).unlink()
        box.cut_after = box.up.carried + 4_000_000
        other.push(task, other.filled(task, 0))
        client.result(120)
    assert any(re.match(r"Another copy .*\(resumed at", what) for what in whats())
    assert not list(Path().rglob("*.partial"))


def test_each_side_is_killed_in_a_download_and_in_an_upload_and_goes_on(site, launch):
    def kill_at(offset, folder, side):
        """The link stands still from when so much of a file has arrived in this folder."""

        def hold():
            notes = (note.read_text() for note in Path(folder).glob("*.note.partial"))
            if not is_there.is_set() and any(int(note[65:] or 0) >= offset for note in notes):
                is_there.set()
                is_killed.wait(60)

        is_there, is_killed = threading.Event(), threading.Event()
        box.on_carry = hold
        assert is_there.wait(120), [command.output for command in started]
        running[side].kill()
        box.drop()
        is_killed.set()
        start(side)

    def start(side):
        started.append(launch(*commands[side]))
        running[side] = started[-1]

    # With privacy.epsilon, training again would give other bytes, and is refused.
    settings = {k: v for k, v in OWN_DATA.items() if v} | ALONE | {"privacy.epsilon": 50}
    running, started, port = {}, [], free_port()
    with link_to(port) as (box, address):
        commands = {
            "coordinator": ["serve", "--out=run", f"--listen=127.0.0.1:{port}", *flags(settings)],
            "client": ["join", address, f"--data={site}", f"--model={MODEL}", "--epochs=1"],
        }
        commands["client"] += ["--state=state", "--device=cpu"]
        for side in commands:
            start(side)
        for folder in ("state", "run/state/files"):
            kill_at(1_000_000, folder, "coordinator")
            kill_at(4_300_000, folder, "client")
        for command in running.values():
            command.finish()
    said = "".join(command.output for command in started if "Joined run" in command.output)
    size = Path("run/model.safetensors").stat().st_size
    assert (said.count("Resuming a download"), said.count("Resuming an upload")) == (2, 2)
    assert said.count("epoch 1/1") == 1
    # From byte 0, the two kills in each direction would have cost over 5.3 MB.
    assert max(box.up.carried - size, box.down.carried - 2 * size) < 4_000_000
    assert not list(Path().rglob("*.partial"))


class Flaky(Impostor):
    """Ends each download after two chunks, and keeps a list of where they started."""

    def __init__(self, resumes=True):
        super().__init__(model=bytes(range(256)) * 40)
        self.starts, self.resumes = [], resumes

    def PullModel(self, request, context):  # noqa: N802
        file, digest = io.BytesIO(self.model), sha256(self.model)
        is_held = self.resumes and request.held.sha256 == digest
        self.starts.append(file.seek(request.held.offset * is_held))
        for count, response in enumerate(chunks.model_responses(file, digest, 2000)):
            if count == 2:
                context.abort(grpc.StatusCode.UNAVAILABLE, "")
            yield pb.PullModelResponse.FromString(response)

    def pull(self):
        with self.listening() as address:
            where = Destination(address)
            connection = Connection(where, 100, SentLog(where, Path("state")))
            with contextlib.closing(connection):
                connection.pull_model(sha256(self.model), False, False, 1 << 20, Path("pulled"))
        return Path("pulled").read_bytes()


@pytest.mark.usefixtures("no_pauses")
@pytest.mark.parametrize(
    ("part", "starts"),
    [
        ("sound", [8000]),
        ("damaged", [8000, 0, 4000, 8000]),
        ("of another file", [0, 4000, 8000]),
    ],
)
def test_a_download_keeps_only_a_sound_part_of_the_same_file(part, starts):
    flaky = Flaky()
    Path("pulled").write_bytes(flaky.model[:8000] + bytes(9000) if part == "sound" else bytes(8000))
    ResumeNote(Path("pulled")).write(sha256(b"" if "another" in part else flaky.model), 8000)
    assert (flaky.pull(), flaky.starts) == (flaky.model, starts)


@pytest.mark.usefixtures("no_pauses")
def test_patience_starts_again_with_progress_and_only_then(monkeypatch):
    def clock():
        return 60.0 * len(flaky.starts)

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=clock))
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 100)
    flaky = Flaky()
    flaky.model *= 4
    assert (flaky.pull(), len(flaky.starts)) == (flaky.model, 11)
    flaky = Flaky(resumes=False)
    with pytest.raises(FedgantError, match="Gave up"):
        flaky.pull()


@pytest.mark.usefixtures("no_pauses")
def test_a_refusal_is_not_taken_for_an_unsteady_link():
    class Refusing(Impostor):
        def PullModel(self, request, context):  # noqa: N802
            is_small.append(request.small_chunks)
            context.abort(next(codes), "")

    is_small, moved_on, cut = [], grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNAVAILABLE
    codes = iter([moved_on, cut, moved_on])
    with Refusing().listening() as address:
        where = Destination(address)
        with contextlib.closing(Connection(where, 9, SentLog(where, Path("state")))) as connection:
            connection.get_plan()
            for _ in range(2):
                with pytest.raises(retries.SupersededError):
                    connection.pull_model("", False, False, 1, Path("pulled"))
    assert is_small == [False, False, True]


def test_the_report_resumes_and_a_part_of_another_file_is_not_added_to():
    def pull(digest, offset):
        request = pb.PullReportRequest(ticket=a.ticket, held={"sha256": digest, "offset": offset})
        responses = list(a.stub.PullReport(request))
        return responses[0].offset, b"".join(response.chunk.data for response in responses)

    with coordinator(ALONE | {"model": "support.models:linear"}) as served:
        task = (a := served.seat("a")).await_task("TRAIN", 1)
        a.push(task, a.filled(task, 1))
        a.await_task("COLLECT")
        report = served.folder.report.read_bytes()
        assert pull(sha256(report), 100) == (100, report[100:])
        assert pull(sha256(report), len(report)) == (len(report), b"")
        assert pull(sha256(b"another"), 100) == pull(sha256(report), 1 << 63) == (0, report)


def test_a_coordinator_is_not_told_of_a_file_from_another_run():
    with StateFolder(Path("state"), "first").claimed() as folder:
        folder.pulled.write_bytes(b"part")
        (note := ResumeNote(folder.pulled)).write(sha256(b"a whole model"), 4)
    for run_id, offset in (("first", 4), ("second", 0)):
        with StateFolder(Path("state"), run_id).claimed():
            assert note.read().offset == offset
