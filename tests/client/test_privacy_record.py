"""The real client in private runs: whatever happens or is asked, nothing is paid for twice."""

# ruff: noqa: N802

import json
import shutil
import time
from pathlib import Path

import pytest
from safetensors.torch import load

from fedgant.client.connection import Connection
from fedgant.client.privacy_record import record_folder
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import sha256
from fedgant.common.tensors.state_dicts import encode
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.commands import eventually
from support.datasets import write_folder
from support.impostor import PLAN, Impostor, sound_model
from support.wire import coordinator

MODELS = [encode({k: v * scale for k, v in sound_model().items()}) for scale in (1, 0.5)]
PRIVATE = {"privacy.epsilon": 3, "federation.clients": 1, "training.epochs": 1}


class Insistent(Impostor):
    """Asks for each of (round, model) in turn, with a pause between, and keeps what it gets."""

    def __init__(self, *asked, plan=(), privacy=()):
        super().__init__({"privacy": {"epsilon": 3} | dict(privacy)} | dict(plan))
        self.asked, self.diffs, self.counts = list(asked), [], []
        self.task = pb.Task(kind="WAIT")

    def Join(self, request, context):
        if request.only_if_seated:
            return pb.JoinResponse()
        self.counts.append((request.own_data.samples, request.own_data.fingerprint))
        return super().Join(request, context)

    def DeclareSpending(self, request, context):
        return pb.DeclareSpendingResponse(verdict={"outcome": "ACCEPTED"})

    def NextTask(self, request, context):
        if request.known.kind == self.task.kind == pb.Task.WAIT:
            time.sleep(0.1)
            number, model = self.asked.pop(0) if self.asked else (0, 0)
            self.model, kind = MODELS[model], "TRAIN" if number else "COLLECT"
            self.task = pb.Task(kind=kind, round=number, model=sha256(self.model))
        return super().NextTask(request, context)

    def PushDiff(self, requests, context):
        self.diffs.append(b"".join(part.chunk.data for part in requests))
        self.task = pb.Task(kind="WAIT")
        return pb.PushDiffResponse(verdict={"outcome": "ACCEPTED"})


@pytest.fixture
def site():
    return write_folder("site", bag=20, trouser=20)


def meet(impostor, site, **options):
    with impostor.listening() as address:
        return take_part(address, data=site, **options)


def test_a_replayed_task_gets_the_same_diff_and_another_model_gets_none(site):
    impostor = Insistent((1, 0), (1, 0), (1, 1), (2, 1), (1, 0))
    output = meet(impostor, site)
    first, again, other_model, second, overwritten = impostor.diffs
    assert load(first).keys() == load(second).keys()
    assert (again, other_model, overwritten) == (first, b"", b"")
    assert output.count("epoch 1/") == 2
    assert "would spend more than its epsilon" in output


def test_more_rounds_than_the_terms_have_are_refused(site):
    impostor = Insistent((3, 0))
    with pytest.raises(FedgantError, match="round 3 of 2"):
        meet(impostor, site)
    assert impostor.diffs == []


def test_a_restart_in_a_new_state_folder_spends_nothing_more(site):
    first, second = Insistent((1, 0)), Insistent((1, 0), (2, 0))
    meet(first, site)
    moved = shutil.move(site, "moved")
    assert "epsilon 3 at delta 1e-05, in 1 private run" in meet(
        second, Path(moved), state=Path("another")
    )
    assert second.counts == first.counts
    assert [bool(diff) for diff in second.diffs] == [False, True]


@pytest.mark.parametrize(
    ("plan", "options", "expected"),
    [
        ({"rounds": 3}, {}, "under other terms"),
        ({}, {"epochs": 7}, "Give the same --epochs"),
        ({}, {"more": True}, "data has changed"),
        ({}, {"validation": True}, "Give the same --data and --validation"),
    ],
)
def test_a_run_cannot_begin_again_otherwise(site, plan, options, expected):
    meet(Insistent(), site)
    if options.pop("more", False):
        write_folder(site, sneaker=1)
    if "validation" in options:
        options = {"validation": write_folder("held", skip=50, bag=9, trouser=9)}
    with pytest.raises(InputError, match=expected):
        meet(impostor := Insistent((1, 0), plan=plan), site, state=Path("another"), **options)
    assert impostor.diffs == []


def test_the_total_follows_data_that_is_moved_and_resized_or_was_validation_data(site):
    held = write_folder("held", skip=50, bag=9, trouser=9)
    meet(Insistent(), site, validation=held)
    images = PLAN.images.model_dump(mode="json") | {"shape": [1, 29, 29]}
    for data, plan in ((held, {}), (Path(shutil.move(site, "moved")), {"images": images})):
        with pytest.raises(InputError, match="in 2 private runs"):
            meet(Insistent(plan=plan | {"run_id": "b"}), data, state=None, max_total_epsilon=3)


def test_runs_add_up_and_a_total_can_be_enforced(site):
    def run(number, **options):
        impostor = Insistent(plan={"run_id": f"run{number}"})
        return meet(impostor, site, state=Path(str(number)), **options), impostor.counts[0][1]

    (_, token), (output, other_token) = run(1), run(2, max_total_epsilon=6, require_epsilon=3)
    assert "epsilon 6 at delta 2e-05, in 2 private runs" in output
    assert token != other_token
    with pytest.raises(InputError, match=r"epsilon 9 .* --max-total-epsilon is 8"):
        run(3, max_total_epsilon=8)
    assert len(list(record_folder().glob("*/run.json"))) == 2
    assert not [file for file in record_folder().glob("*/[ra]*") if file.stat().st_mode & 0o077]


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({"privacy": {"epsilon": None}}, {"require_epsilon": 3}, "not differentially private"),
        ({"privacy": {"epsilon": None}}, {"max_total_epsilon": 3}, "not differentially private"),
        ({}, {"require_epsilon": 2.9}, "epsilon is 3 at a delta of 1e-05"),
        ({"privacy": {"delta": 0.01}}, {"require_epsilon": 3}, "epsilon is 5.3"),
        ({}, {"training_step": print}, "Leave out training_step"),
        ({"plan": {"rounds": -49}}, {}, "federation.rounds is outside"),
        ({"plan": {"training": {"epochs": 10**18}}}, {}, "privacy.epsilon is outside"),
        ({"plan": {"evidence": "samples"}}, {"share_samples": True}, "privacy.epsilon is outside"),
        ({"plan": {"evidence": "private", "epsilon": 5}}, {}, "privacy.epsilon is outside"),
        ({"plan": {"training": {"local_layers": ["0"]}}}, {}, "privacy.epsilon is outside"),
        ({"plan": {"compression": {"diffs": "sparse"}}}, {}, "privacy.epsilon is outside"),
    ],
)
def test_a_client_refuses_a_run_that_it_cannot_keep_private(site, changes, options, expected):
    with pytest.raises(FedgantError, match=expected):
        meet(impostor := Insistent(**changes), site, **options)
    assert impostor.counts == []
    assert not record_folder().exists()


class CrashError(Exception):
    pass


def crash_at(call, served, site, **options):
    def crash(*_):
        raise CrashError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, call, crash)
        with pytest.raises(CrashError):
            take_part(served.address, data=site, **options)
    eventually(lambda: not served.status().clients[0].connected)


def test_a_killed_client_sends_the_diff_that_it_had_made(site):
    with coordinator(PRIVATE | {"training.class_weights": "balanced"}) as served:
        crash_at("push_diff", served, site)
        made = sha256(Path("state/unsent-diff").read_bytes())
        assert "Round 1/2" not in take_part(served.address, data=site)
    state, report = served.folder.store.load(), json.loads(served.folder.report.read_text())
    assert state.rounds[0].diffs["site"].file == made
    (entry,) = record_folder().glob("*/run.json")
    assert report["clients"][0]["privacy"] == json.loads(entry.read_text())["spending"]
    assert [(r["train_loss"], r["client_accuracy"]) for r in report["rounds"]] == [(None, None)] * 2


def test_a_client_that_has_lost_its_record_or_summary_draws_nothing_again(site):
    with coordinator(PRIVATE | {"scoring.evidence": "private"}) as served:
        crash_at("submit_summary", served, site, name="north", state=None)
        for file in record_folder().glob("*/answer-summary"):
            file.unlink()
        with pytest.raises(InputError, match="is lost"):
            take_part(served.address, data=site, name="north", state=None)
        shutil.rmtree(record_folder())
        with pytest.raises(InputError, match="has no record of what it has spent"):
            take_part(served.address, data=site, name="north", state=None)
        with pytest.raises(FedgantError, match="a new record would spend epsilon again"):
            take_part(served.address, data=site, name="north", state=Path("another"))
    assert not list(record_folder().glob("*/answer-*"))


def test_the_coordinator_checks_the_arithmetic_of_a_declared_budget():
    figures = {"delta": 1e-5, "noise_multiplier": 2, "sample_rate": 1, "steps": 1, "order": 8}
    with coordinator(PRIVATE) as served:
        a = served.seat("a")

        def declare(**changes):
            request = pb.DeclareSpendingRequest(ticket=a.ticket, **figures | changes)
            return served.stub.DeclareSpending(request).verdict.reason

        assert declare(epsilon=1) == "its figures give an epsilon of 2.21411, and not its own"
        assert "not within the run's" in declare(epsilon=3.214109, steps=2)
        assert "out of range" in declare(epsilon=2.214109, sample_rate=float("nan"))
        assert declare(epsilon=2.214109) == ""
