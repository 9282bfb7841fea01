"""What each caller is shown of the status, and in which form."""

import re

import pytest

from fedgant.cli.following import open_source
from fedgant.common.wire.status import from_message, read_change, read_status
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.live import status_feed
from fedgant.server.logic import status as logic
from fedgant.server.service import status_streams
from support.commands import eventually
from support.wire import coordinator

LOSSES = {"north": 1.734375, "south": 0.000040625}
ROUNDS = {"federation.rounds": 4}


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr(status_feed, "_FILE_SECONDS", 0.05)
    monkeypatch.setattr(status_feed, "_FILE_LOAD", 1)
    monkeypatch.setattr(status_streams, "_LOAD", 1)


def train(clients, number):
    for client in clients:
        task = client.await_task("TRAIN", number)
        client.push(task, client.filled(task, 0), epoch_losses=[9, LOSSES[client.name]])
    for client in clients:
        client.await_task("TRAIN", number + 1)


def state_activity(client, **activity):
    client.stub.NextTask(pb.NextTaskRequest(ticket=client.ticket, activity=activity))


def every_answer(stub):
    requests = [{}, {"brief": True}, {"round": 2}, {"site": "south"}, {"site": "south", "brief": 1}]
    for request in requests:
        yield stub.GetStatus(pb.GetStatusRequest(**request)).status
    for changes in (False, True):
        stream = stub.WatchStatus(pb.WatchStatusRequest(changes=changes))
        yield next(stream).status
        stream.cancel()


def test_a_member_is_shown_its_own_detail_and_a_read_only_invite_all():
    with coordinator(ROUNDS) as served:
        clients = north, south = [*map(served.seat_invited, LOSSES)]
        watcher = CoordinatorStub(served.dial(served.invite("auditor", "watcher")))
        streams = [north.stub.WatchStatus(pb.WatchStatusRequest(changes=c)) for c in (False, True)]
        for number in (1, 2):
            train(clients, number)
        state_activity(south, device="South's GPU", progress=0.5, images_per_second=1200)
        state_activity(north, device="North's GPU")
        # A stream of changes starts from the last status that was sent, which is a moment old.
        eventually(lambda: all(m.clients[0].device for m in every_answer(watcher)))

        for message in every_answer(watcher):
            status = from_message(message)
            assert status.view == "full"
            assert "0.000040625" in status.model_dump_json()
            assert LOSSES in [sites.train_loss for sites in status.round_sites]
            assert (status.clients[1].doing, status.clients[1].speed) == (
                "training, 50%",
                "1,200 images/s",
            )
        seen = [*every_answer(north.stub)]
        for stream in streams:
            for response in stream:
                seen.append(response.status)
                if any(round_.round == 3 for round_ in response.status.rounds):
                    break
        for status in map(from_message, seen):
            assert status.view == "member"
            assert not re.search(r"0\.000040625|South's|low-loss", status.model_dump_json())
            for other in (client for client in status.clients if client.name == "south"):
                assert {other.last_contact, other.task_progress, other.images_per_second} == {None}
        own = from_message(seen[0])
        assert (own.viewer, own.clients[0].device) == ("north", "North's GPU")
        assert own.round_sites[1].train_loss == {"north": LOSSES["north"]}
        assert (own.clients[1].state, own.awaited) == ("training", ("north", "south"))


def test_hidden_class_counts_hide_each_loss_from_every_viewer():
    with coordinator(ROUNDS | {"privacy.show_class_counts": False}) as served:
        clients = [*map(served.seat, LOSSES)]
        for number in (1, 2):
            train(clients, number)
        folder = open_source("run")
        statuses = [*map(from_message, every_answer(served.stub)), folder.now(site="south")]
        for status in (*statuses, folder.round(2)):
            assert status.losses_hidden_by == "privacy.show_class_counts"
            assert not re.search(r"1\.734375|0\.000040625|-loss", status.model_dump_json())


@pytest.mark.parametrize("is_member", [False, True])
def test_the_changes_add_up_to_the_brief_status(monkeypatch, is_member):
    monkeypatch.setattr(logic, "MOST_NAMES_IN_BRIEF", 1)
    with coordinator(ROUNDS) as served:
        south = served.seat_invited("south")
        stub = south.stub if is_member else served.stub
        stream = stub.WatchStatus(pb.WatchStatusRequest(changes=True), timeout=60)
        status, changes = read_status(next(stream).status), []
        clients = [south, served.seat_invited("north")]
        for number in (1, 2, 3):
            train(clients, number)
            while len(status.rounds) <= number:
                if (response := next(stream)).is_change:
                    changes.append(response.status)
                    status = read_change(status, response.status)
                else:
                    status = read_status(response.status)
        whole = from_message(stub.GetStatus(pb.GetStatusRequest(brief=True)).status)
        detail = from_message(stub.GetStatus(pb.GetStatusRequest(round=2)).status)

    assert (status.rounds, status.round_sites) == (whole.rounds, whole.round_sites)
    assert [client.name for client in status.clients] == ["north", "south"]
    assert min(round_.round for round_ in changes[-1].rounds) >= 3
    own = {"south": LOSSES["south"]}
    assert (status.rounds[1].picked, status.round_sites[1].picked) == ((), 2)
    assert status.round_sites[1].train_loss == (own if is_member else {})
    assert detail.rounds[0].picked == ("north", "south")
    assert detail.round_sites[0].train_loss == (own if is_member else LOSSES)


def test_a_folder_shows_the_clients_while_its_coordinator_lives_and_stores_none_of_it():
    with coordinator(ROUNDS) as served:
        north, _ = clients = [*map(served.seat, LOSSES)]
        train(clients, 1)
        state_activity(north, device="North's GPU", progress=0.25)
        folder = open_source("run")
        eventually(lambda: folder.now().clients[0].doing == "training, 25%")
        assert folder.now().clients[0].connected is None
        left_by_a_kill = served.folder.live_file.read_bytes()
    assert not served.folder.live_file.exists()
    assert b"North's GPU" not in served.folder.store.path.read_bytes()
    served.folder.live_file.write_bytes(left_by_a_kill)
    status = folder.now()
    assert (status.unattended, status.seconds_left, status.awaited) == (True, None, ())
    assert {(client.state, client.device) for client in status.clients} == {("", None)}
