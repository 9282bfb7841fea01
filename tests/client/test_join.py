"""The real client against the real coordinator, over a socket, within this process."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.wire.network import Address
from fedgant.server.service import sessions
from support.clients import take_part
from support.commands import eventually, free_port
from support.datasets import write_folder
from support.wire import coordinator

ALONE = {"federation.clients": 1}
SCORED = {"scoring.evidence": "samples"}


@pytest.fixture
def site():
    return write_folder("site", bag=20, trouser=20)


def test_a_client_says_what_it_sends_and_ends_with_the_final_model(site):
    with coordinator(ALONE | SCORED) as served:
        output = take_part(served.address, data=site, share_samples=True, epochs=3)
    assert output.index("  - 5 of this client's images, with labels") < output.index("Joined")
    assert "as site, with 40 images (1x28x28) in 2 of 3 classes. Training on cpu." in output
    assert "Audition  epoch 1  loss" in output
    assert "Round 2/2  epoch 3/3  loss" in output
    assert "Its GANT score is" in output
    assert Path("state/model.safetensors").read_bytes() == served.folder.model.read_bytes()
    assert Path("state/report.json").read_bytes() == served.folder.report.read_bytes()


def test_plain_fedavg_has_no_audition_and_needs_no_consent(site):
    with coordinator(ALONE) as served:
        assert "Audition" not in take_part(served.address, data=site)
    (client,) = json.loads(served.folder.report.read_text())["clients"]
    assert (client["name"], client["share"], client["gant"]) == ("site", None, None)


def test_tied_bfloat16_weights_make_the_round_trip(site):
    model = "support.models:tied_bfloat16"
    with coordinator(ALONE | {"model": model}) as served:
        take_part(served.address, data=site, model=model)
    final = load_file("state/model.safetensors")
    initial = load_file(served.folder.blobs.path(served.folder.store.load().charter.initial_model))
    assert final["2.weight"].dtype == torch.bfloat16
    assert torch.equal(final["2.weight"], final["3.weight"])
    assert not torch.equal(final["2.weight"], initial["2.weight"])


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        (SCORED, {}, "5 of this client's images, with labels. Nothing has been sent"),
        ({"model": "support.models:with_batch_norm"}, {}, "never imports code"),
        (SCORED, {"share_samples": True, "max_samples": 4}, "--max-samples is 4. Nothing has been"),
        ({}, {"model": "my:model"}, "Leave out --model"),
        ({}, {"data": None}, "each client brings its own data"),
        ({"data.classes": ["bag", "hat"]}, {}, "not classes of this run: 'trouser'"),
        ({"data.train": "site"}, {"data": None}, "Give the folder that holds your copy"),
    ],
)
def test_a_client_that_cannot_take_part_takes_no_seat(site, changes, options, expected):
    with coordinator(changes) as served:
        with pytest.raises(InputError, match=expected):
            take_part(served.address, **{"data": site} | options)
        assert not served.status().clients


def test_a_shard_of_data_train_needs_an_identical_copy(site):
    write_folder("same/site", bag=20, trouser=20)
    write_folder("other/site", bag=21, trouser=19)
    with coordinator(ALONE | {"data.train": "site", "data.limit": 30}) as served:
        with pytest.raises(InputError, match="differs from the coordinator's"):
            take_part(served.address, data_root=Path("other"))
        assert "as shard-1, with 30 images" in take_part(served.address, data_root=Path("same"))


def test_a_proxy_does_not_come_between_a_client_and_loopback(site, monkeypatch):
    for variable in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    with coordinator(ALONE) as served:
        assert "The final model" in take_part(served.address, data=site, wait=5)


def test_a_client_hears_why_the_run_failed(site):
    with coordinator(ALONE | {"training.lr": 1e30}) as served:
        failure = pytest.raises(FedgantError, match=r"(?s)run has failed.*site: .*lower the lr")
        with failure:
            take_part(served.address, data=site)


def test_a_client_waits_for_the_start_sits_out_an_outage_and_keeps_its_name(site, monkeypatch):
    # A second client of the same name is refused only at the first one's next heartbeat.
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 0.2)
    address, lines = Address("127.0.0.1", free_port()), []

    def says(text):
        return eventually(lambda: any(text in line for line in lines), patience=60)

    with ThreadPoolExecutor() as pool:
        client = pool.submit(take_part, address, lines, data=site, name="a")
        says("No coordinator yet")
        with coordinator({"federation.rounds": 1}, port=address.port):
            says("Joined")
        says("Lost the coordinator")
        with coordinator({"federation.rounds": 1}, port=address.port) as served:
            says("Reconnected")
            # Any of its calls may be the first to get through, and only a heartbeat holds the seat.
            eventually(lambda: served.status().clients[0].connected)
            try:
                with pytest.raises(InputError, match="a is already connected"):
                    take_part(address, data=site, name="a", state=Path("twin"))
            finally:
                other = served.seat("b")
                task = other.await_task("TRAIN", 1)
                other.push(task, other.filled(task, 0))
            assert "The final model" in client.result(timeout=60)
