"""The real client against a coordinator that asks for, or sends, what it should not."""

import io
import itertools
import pickle
import sys
import zlib
from pathlib import Path

import pytest
import torch

from fedgant.cli.output.terminal import say
from fedgant.client import retries
from fedgant.common.errors import FedgantError
from fedgant.common.tensors.state_dicts import encode
from fedgant.common.wire import chunks
from fedgant.proto import coordinator_pb2 as pb
from support.chunks import chunks_of
from support.clients import take_part
from support.datasets import write_folder
from support.impostor import PLAN, Impostor, sound_model

IMAGES = PLAN.images.model_dump(mode="json")
SHARDING = {"data": "custom", "limit": None, "partition": "iid", "shards": 1, "fingerprint": ""}
COLLECT = {"kind": "COLLECT"}


@pytest.fixture
def site():
    return write_folder("site", bag=9, trouser=9)


def refusal(impostor, **options):
    with impostor.listening() as address, pytest.raises(FedgantError) as caught:
        take_part(address, **options)
    assert not impostor.received
    assert not list(Path().rglob("model.safetensors"))
    return str(caught.value)


def test_the_impostor_is_believed_when_it_behaves(site):
    impostor = Impostor()
    with impostor.listening() as address:
        assert "The final model" in take_part(address, data=site)
    assert impostor.received == ["diff"]


@pytest.mark.parametrize("task", [{}, COLLECT], ids=["to train", "final"])
@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda m: pickle.dumps([1]), "not a valid safetensors file"),
        (lambda m: encode(m)[:-1], "not a valid safetensors file"),
        (lambda m: encode(m | {"0.bias": torch.zeros(2)}), "0.bias is 2, not 16"),
        (lambda m: encode(m | {"0.bias": m["0.bias"].long()}), "0.bias is torch.int64"),
        (lambda m: encode(m | {"0.bias": m["0.bias"] / 0}), "0.bias holds NaN or infinity"),
        (lambda m: encode(m | {"more": torch.zeros(1 << 20)}), "it is larger than the"),
    ],
)
def test_a_malformed_model_is_refused(site, spoil, expected, task):
    assert expected in refusal(Impostor(model=spoil(sound_model()), task=task), data=site)


def test_an_endless_model_is_cut_off(site):
    impostor = Impostor()
    (chunk,) = chunks_of(bytes(chunks.CHUNK_BYTES))
    impostor.PullModel = lambda *_: itertools.repeat(pb.PullModelResponse(chunk=chunk), 10_000)
    assert "it is larger than the" in refusal(impostor, data=site)


@pytest.mark.parametrize(
    ("lies", "expected"),
    [
        ({"plan": {"images": IMAGES | {"shape": [3, 10**5, 10**5]}}}, "data.shape is outside"),
        ({"plan": {"images": IMAGES | {"mean": [0, 0]}}}, "data.mean is outside"),
        ({"plan": {"weights": "/etc/passwd"}}, "does not understand weights"),
        ({"plan": {"model": "trap:build"}}, "never imports code"),
        ({"plan": {"model": "trap"}}, "there is no model 'trap'"),
        ({"plan": {"evidence": "samples"}}, "Add --share-samples"),
        ({"plan": {"evidence": "private", "epsilon": 1e6}}, "Add --max-epsilon"),
        ({"task": {"kind": "AUDITION", "round": 0}}, "an audition that the run does not have"),
        ({"task": {"corrected": True}}, "a correction that the run does not have"),
        ({"task": {"round": 3}}, "round 3 of 2"),
        ({"seat": {"name": "a\x1b[2J"}}, "it names this client"),
        ({"task": COLLECT, "report": b"[]"}, "it is not a report"),
    ],
)
def test_what_the_command_line_did_not_allow_is_refused(site, lies, expected):
    Path("trap.py").write_text("raise SystemExit('imported')")
    assert expected in refusal(Impostor(**lies), data=site)
    assert "trap" not in sys.modules


def test_calling_a_run_public_does_not_get_a_clients_own_images(site):
    plan = {"evidence": "samples", "sharding": SHARDING | {"data": "mnist", "train": None}}
    assert "Add --share-samples" in refusal(Impostor(plan), data=site)


@pytest.mark.parametrize("train", ["../site", "/etc", "inner/../../site"])
def test_a_shard_is_never_read_from_outside_the_data_root(site, train):
    Path("root").mkdir()
    impostor = Impostor({"sharding": SHARDING | {"train": train}})
    assert "outside --data-root" in refusal(impostor, data_root=Path("root"))


def test_names_from_the_coordinator_are_never_paths(site, tmp_path, monkeypatch):
    (inner := tmp_path / "one" / "two").mkdir(parents=True)
    monkeypatch.chdir(inner)
    with Impostor({"run_id": "../../x"}, seat={"name": "../../../y"}).listening() as address:
        take_part(address, data=tmp_path / site, state=None)
    (saved,) = tmp_path.rglob("model.safetensors")
    assert saved.parents[2] == inner / "fedgant-client"


def test_terminal_escapes_from_the_network_are_not_printed(capsys):
    say("Share\x1b]0;title\x07\r\x9b2J\nnext")
    assert capsys.readouterr().out == "Share?]0;title???2J\nnext\n".replace("?", "\ufffd")


@pytest.mark.parametrize(
    ("task", "crc32_of", "is_taken"),
    [
        ({}, "sent", True),
        ({}, "named", False),
        ({}, None, False),
        (COLLECT, "sent", False),
    ],
)
def test_a_model_is_held_to_its_crc32_for_training_and_to_its_hash_for_a_receipt(
    site, monkeypatch, task, crc32_of, is_taken
):
    monkeypatch.setattr(retries, "_MAX_DAMAGED_TRANSFERS", 1)
    impostor = Impostor(task=task)
    models = {"named": impostor.model, "sent": impostor.model[:-8] + bytes(8)}

    def pull(request, _):
        crc32 = zlib.crc32(models[crc32_of]) if crc32_of else None
        framed = chunks.model_responses(io.BytesIO(models["sent"]), request.model, 9999, crc32)
        return map(pb.PullModelResponse.FromString, framed)

    impostor.PullModel = pull
    with impostor.listening() as address, pytest.raises(FedgantError, match="arriving damaged"):
        take_part(address, data=site)
    assert impostor.received == ["diff"] * is_taken
    assert not list(Path().rglob("model.safetensors"))
