"""The real client through a cut connection, a forgetful NAT and a full GPU."""

import contextlib
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import torch

from benchmarks.faults.middlebox import Middlebox
from fedgant.client import retries
from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256
from fedgant.common.models.build import build_model
from fedgant.common.tensors.state_dicts import encode, snapshot
from fedgant.common.wire import network
from fedgant.common.wire.network import Address
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server import listener
from fedgant.server.live import ledger
from fedgant.server.service import sessions
from support.clients import take_part
from support.commands import eventually, free_port
from support.datasets import write_folder
from support.impostor import PLAN, Impostor
from support.wire import coordinator

ALONE = {"federation.clients": 1, "federation.rounds": 1}


@pytest.fixture
def site():
    return write_folder("site", bag=9, trouser=9)


@contextlib.contextmanager
def behind_a_middlebox(served, **link):
    box = Middlebox(("127.0.0.1", served.tls.port), **link)
    with box.listening(socket.create_server(("127.0.0.1", 0))) as port:
        yield box, served.invite("a", address=Address("127.0.0.1", port))


def test_an_upload_that_is_cut_is_sent_again_without_training_again(site):
    model = "support.models:larger_than_a_message"
    changes = ALONE | {"model": model, "training.lr": 0.001}
    with coordinator(changes) as served, behind_a_middlebox(served) as (box, invite):
        box.cut_after = 3 << 20
        output = take_part(invite, data=site, model=model, epochs=1)
    assert (box.connections, output.count("epoch 1/1")) == (2, 1)
    assert output.index("Lost the coordinator") < output.index("Reconnected")
    assert not list(Path("run").rglob("*.partial"))


def test_heartbeats_keep_the_connection_and_the_seat_through_long_training(site, monkeypatch):
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(ledger, "SILENCE_SECONDS", 2)
    model = "support.models:held_in_training"
    Path("hold").touch()
    with (
        coordinator(ALONE | {"model": model}) as served,
        behind_a_middlebox(served, idle_seconds=2) as (box, invite),
        ThreadPoolExecutor() as pool,
    ):
        client = pool.submit(take_part, invite, data=site, model=model)
        try:
            eventually(Path("holding").exists, patience=60)
            time.sleep(3)
            assert served.status().clients[0].connected
        finally:
            Path("hold").unlink()
        client.result(60)
    assert (box.connections, box.forgotten) == (1, 0)


def test_the_coordinator_bears_pings_at_the_rate_that_clients_send_them(monkeypatch):
    def end_of_an_idle_watch():
        with coordinator() as served, pytest.raises(grpc.RpcError) as caught:
            list(served.stub.WatchStatus(pb.WatchStatusRequest(), timeout=5))
        return caught.value

    # gRPC pings once a second at the most.
    monkeypatch.setattr(network, "KEEPALIVE_MS", 1000)
    assert end_of_an_idle_watch().code() == grpc.StatusCode.DEADLINE_EXCEEDED
    monkeypatch.setattr(listener, "server_options", lambda *_: [])
    assert end_of_an_idle_watch().details() == "Too many pings"


@pytest.mark.parametrize("words", ["", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"])
def test_a_full_gpu_gives_advice_and_the_client_can_rejoin(site, words):
    model = "support.models:needs_free_memory"
    Path("gpu-is-full").write_text(words)
    with coordinator(ALONE | {"model": model}) as served:
        invite = served.invite("a")
        with pytest.raises(
            FedgantError, match=r"GPU is out of memory.*--device cpu.*keeps its seat"
        ):
            take_part(invite, data=site, model=model)
        Path("gpu-is-full").unlink()
        assert "The final model" in take_part(invite, data=site, model=model)
        assert served.status().rounds[0].reported == ["a"]


def test_any_other_error_in_training_is_named(site):
    model = "support.models:needs_free_memory"
    Path("gpu-is-full").write_text("no such kernel")
    with (
        coordinator(ALONE | {"model": model}) as served,
        pytest.raises(FedgantError, match=r"Training failed \(RuntimeError: no such kernel\)"),
    ):
        take_part(served.address, data=site, model=model)


def test_a_client_keeps_to_its_threads_and_never_forks(site, monkeypatch):
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    with coordinator(ALONE | {"training.threads": 3}) as served:
        try:
            take_part(served.address, data=site)
            assert torch.get_num_threads() == 3
        finally:
            torch.set_num_threads(1)


def test_a_client_that_is_stopped_during_an_outage_does_not_count_that_time(site, monkeypatch):
    port, lines, real = free_port(), [], time.monotonic
    with ThreadPoolExecutor() as pool:
        client = pool.submit(take_part, Address("127.0.0.1", port), lines, data=site, wait=120)
        eventually(lambda: lines)
        monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: real() + 7200))
        with coordinator(ALONE, port=port):
            assert "The final model" in client.result(60)


def test_a_diff_that_is_damaged_during_an_outage_is_made_again(site):
    class Away(Impostor):
        def PushDiff(self, requests, context):  # noqa: N802
            self.received.append(b"".join(part.chunk.data for part in requests))
            if len(self.received) == 1:
                Path("state/unsent-diff").write_bytes(self.received[0][:-64] + bytes(64))
                context.abort(grpc.StatusCode.UNAVAILABLE, "")
            return super().PushDiff(requests, context)

    with (away := Away()).listening() as address:
        assert "unsent-diff is damaged" in take_part(address, data=site)
    assert away.received[0] == away.received[1]


@pytest.mark.parametrize(("asked", "first"), [(0, 1 << 19), (1 << 20, 1 << 20), (1 << 30, 1 << 21)])
def test_a_diff_goes_in_the_coordinators_chunks_and_in_small_ones_after_a_stall(site, asked, first):
    class Stalling(Impostor):
        def PushDiff(self, requests, context):  # noqa: N802
            self.sizes.append(max(len(part.chunk.data) for part in requests))
            if len(self.sizes) == 1:
                context.abort(grpc.StatusCode.DATA_LOSS, "The transfer stalled.")
            return super().PushDiff(requests, context)

    model = "support.models:larger_than_a_message"
    weights = encode(snapshot(build_model(model, PLAN.images, 0)))
    stalling = Stalling({"model": model}, weights, seat={"chunk_bytes": asked})
    stalling.sizes = []
    with stalling.listening() as address:
        take_part(address, data=site, model=model, epochs=1)
    assert stalling.sizes == [first, 1 << 16]


def test_before_its_diff_goes_a_client_waits_for_the_disk_for_its_receipt_alone(site, monkeypatch):
    synced, fsync = {}, os.fsync

    def recording(descriptor):
        fsync(descriptor)
        for file in Path("state").iterdir():
            if os.path.samestat(file.stat(), os.fstat(descriptor)):
                synced[file.name.removesuffix(".partial")] = file.read_bytes()

    class Looking(Impostor):
        def PushDiff(self, requests, context):  # noqa: N802
            self.on_disk = dict(synced)
            self.diff = b"".join(part.chunk.data for part in requests)
            return super().PushDiff(requests, context)

    monkeypatch.setattr(os, "fsync", recording)
    with (looking := Looking()).listening() as address:
        take_part(address, data=site)
    assert json.loads(looking.on_disk["receipt.json"])["sent"] == {"1": [sha256(looking.diff)]}
    assert not looking.on_disk.keys() & {"pulled-model", "unsent-diff", "unsent.json"}
