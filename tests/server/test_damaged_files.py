"""No damaged stored file is used: a client sends it again, or the run stops and names it."""

import asyncio
import json
import re
import shutil
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import torch

from fedgant.client import retries
from fedgant.common.config.loader import load_settings
from fedgant.common.errors import FedgantError
from fedgant.common.files import file_sha256
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.coordinator import Coordinator
from fedgant.server.logic import events
from fedgant.server.results import rescore
from fedgant.server.service import restoration, sessions
from fedgant.server.startup.preparation import create_or_resume, prepare
from fedgant.server.storage.folders import RunFolder
from support.chunks import chunks_of
from support.clients import take_part
from support.commands import eventually
from support.datasets import write_folder
from support.wire import OWN_DATA, code_of, coordinator

SCORED = {"scoring.evidence": "samples", "audition.epochs": 1, "data.shape": [1, 8, 8]}
SCORED |= {"federation.server_optimizer": "adam"}


@pytest.fixture(autouse=True)
def quick_heartbeats(monkeypatch):
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 0.5)
    # So that a test that fails does not wait half an hour for its client.
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0)


def zero_a_part(file):
    """It keeps its size and its header, so it still loads."""
    content = file.read_bytes()
    lost = min(len(content) // 8, 1 << 16)
    replace(file, content[:-lost] + bytes(lost))


def truncate(file):
    replace(file, file.read_bytes()[:-100])


def replace(file, content):
    """The coordinator may have it mapped, and would crash if it shrank in place."""
    (new := file.with_suffix(".new")).write_bytes(content)
    new.replace(file)


def noise(client, task):
    random = torch.Generator().manual_seed(task.round + sum(client.ticket.encode()))
    model = client.pull(task)
    return {name: torch.randn(model[name].shape, generator=random) / 99 for name in sorted(model)}


def audition(client, is_private=False):
    task = client.await_task("AUDITION")
    if is_private:
        verdict = client.submit_summary(torch.zeros(3, 64), torch.tensor([8.0, 8, 0]))
    else:
        client.submit_histogram([8, 8, 0])
        images = torch.full((2, 1, 8, 8), client.ticket.encode()[-1], dtype=torch.uint8)
        verdict = client.submit_samples(images, torch.tensor([0, 1]))
    assert (verdict, client.push(task, noise(client, task))) == ("ACCEPTED", "ACCEPTED")


def outcome(folder):
    return folder.model.read_bytes(), json.loads(folder.report.read_text())["clients"]


def with_a_real_client(site, evidence, damage):
    """Damages all that the real client has, once it has reported in the last round."""
    with (
        ThreadPoolExecutor() as pool,
        coordinator(SCORED | {"scoring.evidence": evidence}) as served,
    ):
        real = pool.submit(
            take_part, served.address, name="a", data=site, share_samples=True, wait=10
        )
        audition(hand := served.seat("b"), is_private=evidence == "private")
        hand.push(task := hand.await_task("TRAIN", 1), noise(hand, task))
        diff = noise(hand, task := hand.await_task("TRAIN", 2))
        eventually(lambda: served.status().rounds[1].reported)
        state = served.folder.store.load()
        client, last = state.clients["a"], state.rounds[1].diffs["a"]
        for digest in (last.file, client.audition.file, client.evidence, state.model):
            damage(served.folder.blobs.path(digest))
        assert hand.push(task, diff) == "ACCEPTED"
        said = real.result(120)
    found = outcome(served.folder), served.folder.log.read_text(), said
    for folder in ("run", "state"):
        shutil.rmtree(folder)
    return found


def test_a_client_sends_its_copies_again_and_the_result_is_the_same():
    site = write_folder("site", bag=9, trouser=9)
    undisturbed, *_ = with_a_real_client(site, "samples", lambda file: None)
    result, log, said = with_a_real_client(site, "samples", zero_a_part)
    assert result == undisturbed
    assert log.count("is whole again") == said.count("has this client's copy") == 4


def test_a_private_summary_is_sent_again_and_not_drawn_again():
    _, log, _ = with_a_real_client(write_folder("site", bag=9, trouser=9), "private", Path.unlink)
    assert log.count("is whole again") == 4


def resume(folder):
    async def drive():
        live = Coordinator(folder, preparation, clients_outlive=False)
        live.start()
        await live.drive()

    settings = load_settings(None, defaults=OWN_DATA | SCORED)
    preparation = prepare(settings, [], torch.device("cpu"))
    with folder.claimed():
        create_or_resume(folder, settings, [], preparation)
        asyncio.run(drive())
    return outcome(folder)


def test_without_a_copy_each_damaged_file_stops_the_run_by_name(monkeypatch):
    monkeypatch.setattr(restoration, "ANSWER_SECONDS", 0)
    with coordinator(SCORED) as served:
        a, b = served.seat("a"), served.seat("b")
        audition(a)
        audition(b)
        for client, number in ((a, 1), (b, 1), (a, 2)):
            client.push(task := client.await_task("TRAIN", number), noise(client, task))
    served.folder.store.append(events.RoundSealed())
    state = served.folder.store.load()
    files = {
        "global model": state.model,
        "open round's diff": state.rounds[1].diffs["a"].file,
        "last diff": state.rounds[0].diffs["b"].file,
        "sketches": state.rounds[0].sketches,
        "moments": state.server_state["moments"],
        "audition": state.clients["b"].audition.file,
        "sample batch": state.clients["a"].evidence,
    }
    for title, digest in files.items():
        for damage in (zero_a_part, truncate):
            folder = RunFolder(shutil.copytree("run", Path(f"{title} {damage.__name__}")))
            damage(file := folder.blobs.path(digest))
            with pytest.raises(FedgantError, match=f"{re.escape(str(file))} is damaged.* Restore"):
                resume(folder)
            assert not folder.report.exists()

    # Restored, it goes on. The initial model needs no backup, since the settings give it.
    shutil.copy(served.folder.blobs.path(digest), file)
    zero_a_part(served.folder.blobs.path(state.charter.initial_model))
    assert resume(folder) == resume(served.folder)
    zero_a_part(file)
    with pytest.raises(FedgantError, match=f"{re.escape(str(file))} is damaged"):
        rescore(folder, state.settings, "cnn", torch.device("cpu"), lambda progress: None)


@pytest.mark.parametrize("level", ["none", "8-bit"])
def test_a_damaged_model_is_not_handed_out_and_only_its_true_copy_is_taken(level):
    def resend(content):
        header = {"ticket": a.ticket, "sha256": task.model, "size": len(content)}
        parts = [pb.ResendFileRequest(header=header)]
        parts += [pb.ResendFileRequest(chunk=c) for c in chunks_of(content)]
        return pb.Verdict.Outcome.Name(served.stub.ResendFile(iter(parts)).verdict.outcome)

    with coordinator({"compression.model": level}) as served:
        a, b = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        content = (file := served.folder.blobs.path(task.model)).read_bytes()
        assert resend(content) == "STALE"
        zero_a_part(file)
        pull = pb.PullModelRequest(ticket=a.ticket, model=task.model, compressed=True)
        assert code_of(lambda: list(served.stub.PullModel(pull))) == grpc.StatusCode.UNAVAILABLE
        eventually(lambda: f"{file} is damaged" in served.folder.log.read_text(), patience=20)
        assert served.status().waiting_for == "a copy of a damaged file, from a and b"
        assert resend(b"something else") == "REJECTED"
        a = b
        assert resend(content) == "ACCEPTED"
        assert file_sha256(file) == task.model
        assert list(served.stub.PullModel(pull))
        eventually(lambda: served.status().waiting_for == "a and b to report in round 1")


def test_a_model_that_is_damaged_between_two_pulls_does_not_fit_the_crc32_that_comes_with_it():
    def crc32s(client):
        request = pb.PullModelRequest(ticket=client.ticket, model=task.model)
        parts = list(served.stub.PullModel(request))
        return parts[0].file_crc32, zlib.crc32(b"".join(part.chunk.data for part in parts))

    with coordinator() as served:
        a, b = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        stated, whole = crc32s(a)
        zero_a_part(served.folder.blobs.path(task.model))
        restated, damaged = crc32s(b)
    assert stated == restated == whole != damaged


def test_a_damaged_report_is_not_handed_out():
    def pull():
        return list(served.stub.PullReport(pb.PullReportRequest(ticket=a.ticket)))

    with coordinator({"federation.clients": 1, "federation.rounds": 1}) as served:
        a = served.seat("a")
        a.push(task := a.await_task("TRAIN", 1), noise(a, task))
        a.await_task("COLLECT")
        assert pull()
        zero_a_part(served.folder.report)
        assert code_of(pull) == grpc.StatusCode.UNAVAILABLE
