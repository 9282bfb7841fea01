"""What a client that comes late is told, and what the operator is told of one that refuses."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fedgant.common.errors import FedgantError, InputError
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.report.record import public_events
from support.clients import take_part
from support.commands import eventually, fedgant
from support.datasets import write_folder
from support.impostor import Impostor
from support.wire import code_of, coordinator

SAMPLES = {"scoring.evidence": "samples"}


@pytest.fixture
def site():
    return write_folder("site", bag=9, trouser=9)


@pytest.mark.parametrize("evidence", ["samples", "private"])
def test_a_late_client_learns_before_it_trains_that_it_sends_no_evidence_and_gets_no_score(
    site, evidence
):
    changes = {"scoring.evidence": evidence, "audition.timeout": 1, "federation.quorum": 1}
    with coordinator(changes) as served, ThreadPoolExecutor() as pool:
        first = served.seat("a")
        task = first.await_task("TRAIN", 1)
        late = pool.submit(take_part, served.address, name="b", data=site)
        eventually(lambda: late.done() or len(served.status().clients) == 2)
        first.push(task, first.filled(task, 0))
        first.push(task := first.await_task("TRAIN", 2), first.filled(task, 0))
        before, _ = late.result(60).split("epoch 1", 1)
    assert before.index("no audition, image or summary is sent") < before.index("Joined run")
    assert before.count("This client gets no score and no payout") == 1
    assert "trained on its data alone" not in before
    assert "It has no audition, so gets no score" in served.folder.log.read_text()


def test_a_coordinator_that_said_the_auditions_were_over_gets_no_samples(site):
    class Fickle(Impostor):
        def GetPlan(self, request, context):  # noqa: N802
            return pb.GetPlanResponse(plan_json=json.dumps(self.plan), auditions_closed=True)

    fickle = Fickle(plan={"evidence": "samples"}, task={"kind": "AUDITION", "round": 0})
    with (
        fickle.listening() as address,
        pytest.raises(FedgantError, match="said that they were over"),
    ):
        take_part(address, data=site)


@pytest.mark.parametrize(
    ("changes", "options", "setting"),
    [
        (SAMPLES, {}, "scoring.evidence"),
        (SAMPLES, {"share_samples": True, "max_samples": 1}, "scoring.samples_per_client"),
        ({"scoring.evidence": "private"}, {"max_epsilon": 0.01}, "scoring.epsilon"),
        ({"model": "support.models:held_in_training"}, {}, "model"),
    ],
)
def test_the_status_says_who_has_refused_which_setting(site, changes, options, setting):
    with coordinator(changes) as served:
        north = served.invite("north")
        with pytest.raises(InputError):
            take_part(north, data=site, **options)
        assert served.status().waiting_for == (
            f"2 of 2 clients to join (invited: north), but north has refused this run's {setting}"
        )
        assert f"north has refused this run's {setting}" in served.folder.log.read_text()


def test_the_status_says_who_has_stopped_at_its_data_and_nothing_about_that_data(site):
    (site / "bag").rename(site / "zebra")
    with coordinator() as served:
        with pytest.raises(InputError, match="zebra"):
            take_part(served.address, name="a", data=site)
        assert served.status().waiting_for == (
            "2 of 2 clients to join, but a has stopped at a problem with its data"
        )
    assert "zebra" not in served.folder.log.read_text()


def test_a_refusal_shows_in_the_folder_until_its_client_joins_and_is_in_no_result(site):
    with coordinator(SAMPLES) as served:
        with pytest.raises(InputError):
            take_part(served.address, name="a", data=site)
        assert "a has refused" in json.loads(fedgant("status", "run", "--json"))["waiting_for"]
        served.seat("a")
        served.stub.RefuseTerms(pb.RefuseTermsRequest(name="a", setting="model"))
        assert "refused" not in served.status().waiting_for
    kinds = {event.kind for event in public_events(served.folder.store.read()[1])}
    assert kinds == {"run-started", "client-joined"}


def test_refusals_cannot_fill_the_store_forge_a_line_or_speak_for_the_invited():
    with coordinator() as served:
        served.invite("north")

        def refuse(name, setting="model"):
            return served.stub.RefuseTerms(pb.RefuseTermsRequest(name=name, setting=setting))

        assert code_of(lambda: refuse("north")) == grpc.StatusCode.PERMISSION_DENIED
        assert code_of(lambda: refuse("a", "x\nRound 1")) == grpc.StatusCode.INVALID_ARGUMENT
        for name in ["", "", *map(str, range(30))]:
            refuse(name)
        assert "a client has refused" in served.status().waiting_for
    assert len(served.folder.store.load().refusals) == 22


def test_a_coordinator_that_does_not_know_of_refusals_changes_nothing(site):
    with (
        Impostor(plan={"evidence": "samples"}).listening() as address,
        pytest.raises(InputError, match="Add --share-samples"),
    ):
        take_part(address, data=site)
