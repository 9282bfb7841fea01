# ruff: noqa: N802
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from fedgant.cli import following
from fedgant.cli.following import open_source
from fedgant.common.errors import InputError, UnreachableError
from fedgant.common.wire import watching
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto import coordinator_pb2_grpc as stubs
from support.commands import await_output, free_port
from support.wire import coordinator

ONE_CLIENT = {"federation.clients": 1}


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr(following, "_RETRY_SECONDS", (0.05, 0.05))


def report(client, number):
    task = client.await_task("TRAIN", number)
    client.push(task, client.filled(task, 0))


@pytest.mark.parametrize("is_folder", [False, True])
def test_watch_says_that_it_has_lost_the_coordinator_and_comes_back(launch, is_folder):
    port = free_port()
    with coordinator(ONE_CLIENT, port=port) as served:
        report(served.seat("a"), 1)
        watcher = launch("status", "run" if is_folder else served.address, "--watch")
        await_output(watcher, "Round 1/2")
    await_output(
        watcher, "No coordinator is running" if is_folder else "Lost the coordinator at 127"
    )
    with coordinator(ONE_CLIENT, port=port) as served:
        await_output(watcher, "The coordinator is back")
        report(served.seat("a"), 2)
        output = watcher.finish(0)
    assert (output.count("Round 1/2"), output.count("Round 2/2")) == (1, 1)


class Scripted(stubs.CoordinatorServicer):
    """An earlier release, which knows no changes. It answers nothing while `awake` is clear."""

    def __init__(self):
        self.awake, self.ended = threading.Event(), threading.Event()
        round_ = {"round": 1, "state": "training", "picked": ["a", "b"], "reported": ["a"]}
        self.status = pb.RunStatus(
            run_id="first", phase="training", total_clients=2, total_rounds=2, rounds=[round_]
        )
        self.awake.set()
        self.refusal = None

    def GetStatus(self, request, context):
        self.awake.wait()
        if self.refusal:
            context.abort(*self.refusal)
        return pb.GetStatusResponse(status=self.status)

    def GetContributions(self, request, context):
        self.awake.wait()
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "The run is not done.")

    def WatchStatus(self, request, context):
        yield pb.WatchStatusResponse(status=self.status)
        self.ended.wait()


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(watching, "_QUIET_SECONDS", 0)
    server, servicer = grpc.server(ThreadPoolExecutor(32)), Scripted()
    stubs.add_CoordinatorServicer_to_server(servicer, server)
    servicer.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield servicer
    servicer.awake.set(), servicer.ended.set()
    server.stop(None)


def test_a_coordinator_that_falls_silent_is_lost_too(scripted, monkeypatch):
    source = open_source(scripted.address)
    updates = source.follow()
    first = next(updates).status
    assert (first.view, first.round_sites[0].picked, first.round_sites[0].reported) == ("", 2, 1)
    scripted.awake.clear()
    with monkeypatch.context() as patch:
        patch.setattr(watching, "_ANSWER_SECONDS", 0.2)
        lost = next(updates)
    assert (lost.status, lost.lost) == (first, f"Lost the coordinator at {scripted.address}.")
    scripted.awake.set()
    assert next(updates).lost == ""
    source.close()
    assert list(updates) == []


def test_a_proxys_page_ends_only_a_follower_that_has_never_been_answered(scripted):
    updates = open_source(scripted.address).follow()
    next(updates)
    # These are gRPC's own words for such a page.
    scripted.refusal = grpc.StatusCode.UNAUTHENTICATED, "Received http2 header with status: 401"
    scripted.ended.set()
    assert "a page of its own (HTTP 401)" in next(updates).lost
    with pytest.raises(InputError, match="HTTP 401"):
        next(open_source(scripted.address).follow())
    scripted.refusal = None
    assert next(updates).lost == ""
    updates.close()


def test_only_a_patient_follower_waits_for_the_start_or_for_a_failed_run(scripted):
    nobody = open_source(f"127.0.0.1:{free_port()}")
    with pytest.raises(UnreachableError):
        next(nobody.follow())
    assert "No coordinator answers" in next(nobody.follow(patient=True)).lost

    scripted.status.phase, scripted.status.error = "failed", "No quorum."
    assert len([*open_source(scripted.address).follow()]) == 1
    updates = open_source(scripted.address).follow(patient=True)
    assert next(updates).status.phase == "failed"
    scripted.status.phase = "training"
    assert next(updates).status.phase == "training"
    updates.close()


def test_watch_does_not_take_another_run_for_its_own(scripted, launch):
    watcher = launch("status", scripted.address, "--watch", "--json")
    await_output(watcher, '"run_id":"first"')
    scripted.status.run_id = "second"
    scripted.ended.set()
    assert "Run second has taken the place of run first" in watcher.finish(1)
