import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant import api
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.datasets import write_folder
from support.wire import coordinator

MODEL = "support.models:with_batch_norm"
FROZEN = {"model": MODEL, "training.freeze": "backbone", "federation.clients": 1}


@pytest.mark.parametrize(
    "changes",
    [{}, {"compression": {"diffs": 8, "model": 8}, "federation.aggregator": "median"}],
    ids=["exact", "compressed"],
)
def test_only_the_head_travels_and_changes(changes):
    scored = {"scoring.evidence": "samples", "audition.epochs": 2, "training.batch_size": 8}
    with coordinator(FROZEN | scored | changes) as served:
        data = write_folder("a", bag=16, trouser=16)
        take_part(served.address, data=data, model=MODEL, share_samples=True)
    state, blobs = served.folder.store.load(), served.folder.blobs
    initial, final = (
        load_file(blobs.path(state.charter.initial_model)),
        load_file("run/model.safetensors"),
    )
    head = {"5.weight", "5.bias"}
    assert {name for name in initial if not torch.equal(initial[name], final[name])} == head
    diff = state.rounds[-1].diffs["a"]
    assert {name.partition("\n")[0] for name in load_file(blobs.path(diff.file))} == head
    assert [round_.bytes_down for round_ in state.rounds] == [0, diff.size]
    # So small a head cannot be told from noise, and must not be taken for it.
    assert state.rounds[0].inspections["a"].pattern is None
    assert Path("state/model.safetensors").read_bytes() == served.folder.model.read_bytes()
    assert json.loads(served.folder.report.read_text())["clients"][0]["rounds_credited"] == 2


def test_the_final_test_is_of_the_exact_backbone_though_the_rounds_had_it_rounded():
    with coordinator(FROZEN | {"compression.model": 8}) as served:
        data, held = write_folder("a", bag=16, trouser=16), write_folder("b", 50, bag=9, trouser=9)
        take_part(served.address, data=data, validation=held, model=MODEL)
    stated = json.loads(served.folder.report.read_text())["evaluation"]["pooled"]["loss"]
    assert stated == pytest.approx(api.evaluate("run", held, model=MODEL).loss, abs=2e-7)


def test_a_client_may_send_zeros_for_a_frozen_tensor_and_nothing_else():
    with coordinator(FROZEN | {"federation.clients": 2, "federation.quorum": 1}) as served:
        older, wrong = served.seat("older"), served.seat("wrong")
        task = older.await_task("TRAIN", 1)
        base, zeros = older.pull(task), older.filled(task, 0)
        answer = wrong.push(task, zeros | {"1.running_var": torch.ones(4)})
        assert answer == "REJECTED it changes 1.running_var, which is frozen"
        assert older.push(task, zeros | {"5.bias": torch.ones(3)}) == "ACCEPTED"
        after = older.pull(older.await_task("TRAIN", 2))
    assert torch.equal(after["5.bias"], base["5.bias"] + 1)


def test_a_plan_names_no_new_setting_that_the_run_does_not_use():
    with coordinator({"training.weight_decay": 0.1}) as served:
        training = json.loads(served.stub.GetPlan(pb.GetPlanRequest()).plan_json)["training"]
    assert set(training) == {"epochs", "batch_size", "lr", "momentum", "threads", "weight_decay"}
