import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file

from fedgant.common.files import sha256
from fedgant.common.tensors.compression import SCALES, compress, expand
from fedgant.common.tensors.state_dicts import encode
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.aggregation import aggregators
from support.clients import take_part
from support.datasets import write_folder
from support.wire import coordinator

BOTH_WAYS = {"compression.diffs": "8-bit", "compression.model": "8-bit", "federation.rounds": 1}


def in_8_bits(tensors):
    return dict(compress(tensors, tensors.keys(), "8-bit"))


@pytest.mark.parametrize("aggregator", ["mean", "median"])
def test_compressed_diffs_are_added_to_the_exact_model(aggregator, monkeypatch):
    monkeypatch.setattr(aggregators, "_VALUES_AT_ONCE", 5000)
    with coordinator(BOTH_WAYS | {"federation.aggregator": aggregator}) as served:
        clients = served.seat("a"), served.seat("b")
        task = clients[0].await_task("TRAIN", 1)
        base = clients[0].pull(task)
        diffs = [in_8_bits({n: torch.randn_like(t) / 100 for n, t in base.items()}) for _ in "ab"]
        assert [c.push(task, d) for c, d in zip(clients, diffs, strict=True)] == ["ACCEPTED"] * 2
        final = clients[0].pull(clients[0].await_task("COLLECT"))
    a, b = map(expand, diffs)
    for name, start in base.items():
        torch.testing.assert_close(final[name], start + (a[name] + b[name]) / 2, atol=1e-7, rtol=0)


def test_a_compressed_model_comes_with_its_own_hash():
    with coordinator(BOTH_WAYS) as served:
        a, _ = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        request = pb.PullModelRequest(ticket=a.ticket, model=task.model, compressed=True)
        parts = list(served.stub.PullModel(request))
        content = b"".join(part.chunk.data for part in parts)
        assert parts[0].sha256 == sha256(content)
        assert encode(safetensors.torch.load(content)) == encode(in_8_bits(a.pull(task)))


@pytest.mark.parametrize(
    ("scales", "reason"),
    [
        (torch.tensor([float("nan")]), "0.weight holds NaN or infinity"),
        (torch.tensor([3e38]), "0.weight holds NaN or infinity"),
        (torch.ones(2), "is 2, not 1"),
    ],
)
def test_bad_scales_are_rejected(scales, reason):
    with coordinator(BOTH_WAYS) as served:
        a, _ = served.seat("a"), served.seat("b")
        task = a.await_task("TRAIN", 1)
        verdict = a.push(task, in_8_bits(a.filled(task, 1)) | {"0.weight" + SCALES: scales})
        assert verdict.startswith("REJECTED")
        assert reason in verdict


def test_a_real_client_moves_fewer_bytes_and_collects_the_exact_model():
    with coordinator(BOTH_WAYS | {"federation.clients": 1}) as served:
        take_part(served.address, data=write_folder("north", bag=8, trouser=8))
        (row,) = served.status().rounds
    final = served.folder.model.read_bytes()
    assert max(row.bytes_up, row.bytes_down) < len(final) / 3.5
    assert encode(load_file("state/model.safetensors")) == final
