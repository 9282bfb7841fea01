"""Whatever a method is sent, it answers with one of its stated codes, and the run lives on."""

import itertools
from pathlib import Path

import grpc
import pytest
import torch
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedgant.common.config import scoring_checks
from fedgant.common.evaluation.sums import Sums
from fedgant.common.tensors.state_dicts import encode
from fedgant.server.live import ledger
from fedgant.server.service import sessions
from support.chunks import chunks_of
from support.commands import eventually
from support.methods import METHODS, outcome_of
from support.spoiling import EFFORT, messages, spoilt_bytes
from support.wire import coordinator

Code = grpc.StatusCode
STATED = {
    Code.OK,
    Code.INVALID_ARGUMENT,
    Code.FAILED_PRECONDITION,
    Code.NOT_FOUND,
    Code.DATA_LOSS,
    Code.ALREADY_EXISTS,
    Code.RESOURCE_EXHAUSTED,
}
FILES = {
    "PushDiff": {"1.weight": torch.zeros(3, 784), "1.bias": torch.zeros(3)},
    "SubmitSamples": {"x": torch.zeros(2, 1, 28, 28, dtype=torch.uint8), "y": torch.arange(2)},
    "SubmitSummary": {"sums": torch.zeros(3, 196), "counts": torch.tensor([8.0, 8.0, 0.0])},
}
CONTENTS = {method: encode(tensors) for method, tensors in FILES.items()}
CONTENTS["SubmitRetraining"] = CONTENTS["PushDiff"]
CONTENTS["SubmitSums"] = Sums.of(torch.eye(3), torch.arange(3), None).encode()


@st.composite
def calls(draw, method, sound):
    descriptor = METHODS[method].input_type
    if not draw(st.integers(0, 5)):
        return draw(st.lists(st.binary() | messages(descriptor, sound), max_size=3))
    if method not in CONTENTS:
        return [draw(messages(descriptor, sound))]
    content = draw(spoilt_bytes(CONTENTS[method]))
    header = messages(
        descriptor.fields_by_name["header"].message_type, sound | {"size": len(content)}
    )
    kind = GetMessageClass(descriptor)
    return [kind(header=draw(header)), *(kind(chunk=c) for c in chunks_of(content))]


@pytest.mark.parametrize("method", METHODS)
def test_any_request_gets_a_stated_answer(method, monkeypatch):
    # A call that waits for news, or for a seat's holder to fall silent, need not wait long here.
    monkeypatch.setattr(sessions, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(ledger, "SILENCE_SECONDS", 0.01)
    evidence = "private" if method == "SubmitSummary" else "samples"
    changes = {"model": "support.models:linear", "scoring.evidence": evidence}
    if method == "SubmitRetraining":
        monkeypatch.setattr(scoring_checks, "MAX_RETRAINED_CLIENTS", 10_000)
        changes |= {"scoring.method": "retraining", "scoring.evidence": "none"}
    with coordinator(changes | {"federation.clients": 10_000}) as served:
        numbers, answers = itertools.count(), set()
        model = served.folder.store.load().model

        @settings(max_examples=40 * EFFORT, suppress_health_check=list(HealthCheck))
        @given(st.data())
        def attempt(data):
            # A first answer stands, so only a new client gets past the screening each time.
            client = served.seat(f"client {next(numbers)}", evaluates=True)
            sound = {"ticket": client.ticket, "run_id": client.run_id, "round": 0}
            sound |= {"model": model, "base_model": model, "epoch_losses": [1], "base_accuracy": 0}
            sound["task"] = {"kind": "SOLO", "model": model}
            code = outcome_of(served.channel, method, data.draw(calls(method, sound)))
            assert code in STATED
            answers.add(code)

        attempt()
        assert len(answers) > 1
        assert served.status().phase == "joining"
        eventually(lambda: not list(Path("run").rglob("*.partial")), patience=10)
    assert served.folder.store.load().clients
