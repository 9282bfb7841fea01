"""The real client against the real coordinator, with `scoring.evidence: private`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fedgant.client.connection import Connection
from fedgant.common.errors import InputError
from fedgant.common.privacy.summary import Summary
from fedgant.proto import coordinator_pb2 as pb
from support import clients
from support.commands import eventually
from support.datasets import write_folder
from support.wire import coordinator

PRIVATE = {"scoring.evidence": "private", "federation.clients": 1, "audition.epochs": 2}


class CrashError(Exception):
    pass


def take_part(served, **options):
    site = Path("site")
    if not site.exists():
        write_folder(site, bag=60, trouser=67)
    return clients.take_part(served.address, **{"data": site, "state": None} | options)


def crash_at(call, served):
    def crash(*_):
        raise CrashError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, call, crash)
        with pytest.raises(CrashError):
            take_part(served)
    eventually(lambda: not served.status().clients[0].connected)


def kept_summaries():
    return list(Path("fedgant-client").glob("*/summary-*.safetensors"))


def test_no_image_and_no_true_count_reaches_the_coordinator():
    with coordinator(PRIVATE) as served:
        output = take_part(served, max_epsilon=2)
    assert output.index("(epsilon 2, delta 1e-05)") < output.index("Joined")
    for file in (served.folder.path / "state" / "files").iterdir():
        assert all(tensor.dtype != torch.uint8 for tensor in load_file(file).values())
    (kept,) = kept_summaries()
    client, summary = served.folder.store.load().clients["site"], Summary(**load_file(kept))
    assert served.folder.blobs.path(client.evidence).read_bytes() == kept.read_bytes()
    assert (client.samples, client.histogram) == (summary.samples, summary.histogram(2))
    assert summary.counts.tolist() != [60, 0, 67]
    assert client.audition.base_accuracy == round(client.audition.base_accuracy, 2)
    assert json.loads(served.folder.report.read_text())["clients"][0]["gant"] is not None


def test_a_restarted_client_sends_the_same_summary():
    with coordinator(PRIVATE) as served:
        crash_at("submit_summary", served)
        first = kept_summaries()[0].read_bytes()
        take_part(served)
    evidence = served.folder.store.load().clients["site"].evidence
    assert served.folder.blobs.path(evidence).read_bytes() == first


def test_a_damaged_summary_is_not_sent():
    with coordinator(PRIVATE) as served:
        crash_at("submit_summary", served)
        (kept,) = kept_summaries()
        kept.write_bytes(kept.read_bytes()[:-64] + bytes(64))
        with pytest.raises(InputError, match=f"{kept.name} is damaged. Restore it"):
            take_part(served)
    assert served.folder.store.load().clients["site"].evidence is None


def test_a_client_that_lost_its_summary_never_draws_another():
    with coordinator(PRIVATE) as served:
        crash_at("submit_summary", served)
        shutil.rmtree("fedgant-client")
        with pytest.raises(InputError, match="A new one would spend epsilon again"):
            take_part(served)
    assert kept_summaries() == []


def test_it_needs_none_once_the_coordinator_has_the_first():
    with coordinator(PRIVATE) as served:
        crash_at("push_diff", served)
        shutil.rmtree("fedgant-client")
        assert "The final model" in take_part(served)
    assert kept_summaries() == []


@pytest.mark.parametrize(
    ("changes", "options", "expected"),
    [
        ({}, {"max_epsilon": 1.5}, "at epsilon 2, and the most that it allows is 1.5"),
        ({"scoring.epsilon": 50}, {}, "Add --max-epsilon 50"),
        ({"scoring.evidence": "samples"}, {"max_epsilon": 2}, "Add --share-samples"),
    ],
)
def test_a_client_refuses_what_it_did_not_allow(changes, options, expected):
    with coordinator(PRIVATE | changes) as served:
        with pytest.raises(InputError, match=expected):
            take_part(served, **options)
        assert not served.status().clients
    assert kept_summaries() == []


def test_the_coordinator_checks_a_summary_and_takes_no_images():
    sums, counts = torch.zeros(3, 196), torch.tensor([8.0, 9, -1])
    with coordinator(PRIVATE) as served:
        a = served.seat("a", samples=16)
        refusal = "REJECTED this run's scoring.evidence is private"
        assert a.submit_histogram([8, 8, 0]) == refusal
        assert a.submit_samples(torch.zeros(2, 1, 28, 28).byte(), torch.tensor([0, 1])) == refusal
        assert a.submit_summary(sums[:, 1:], counts) == "REJECTED sums is 3x195, not 3x196"
        assert a.submit_summary(sums / 0, counts) == "REJECTED sums holds NaN or infinity"
        assert a.submit_summary(sums, 99 * counts).startswith("REJECTED it adds up to 1584")
        assert a.submit_summary(sums + 99, counts).startswith("REJECTED its sums are larger")
        assert [a.submit_summary(sums, counts) for _ in "12"] == ["ACCEPTED", "DUPLICATE"]


def test_the_plan_of_other_runs_has_no_key_that_an_older_client_would_refuse():
    with coordinator({"scoring.evidence": "samples"}) as served:
        assert "epsilon" not in served.stub.GetPlan(pb.GetPlanRequest()).plan_json
