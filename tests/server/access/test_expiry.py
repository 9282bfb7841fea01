"""Invites that expire, and their renewal."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import pytest

from benchmarks.faults.middlebox import Middlebox
from fedgant.cli.following import open_source
from fedgant.client import retries
from fedgant.common.errors import InputError
from fedgant.common.expiry import parse_expiry
from fedgant.common.wire.invite import read_invite
from fedgant.common.wire.network import Address
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.access.invites import renew
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.invite_list import hash_token
from support.clients import take_part
from support.commands import eventually, fedgant
from support.datasets import write_folder
from support.wire import coordinator

PAST = datetime(2020, 2, 3, 4, 5, 6, tzinfo=UTC)
REFUSAL = r"north expired on 2020-02-03 at 04:05:06 UTC\. .* `fedgant renew`"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2131-03-01", "2131-03-01 23:59:59"),
        ("2131-03-01T18:00+01:00", "2131-03-01 17:00:00"),
        ("2131-03-01 18:00:30Z", "2131-03-01 18:00:30"),
    ],
)
def test_a_date_means_the_same_in_every_time_zone(text, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "XXX-13")
        time.tzset()
        moment = parse_expiry(text)
    time.tzset()
    assert str(moment) == f"{expected}+00:00"


def test_a_duration_counts_from_now():
    assert abs(parse_expiry("1.5d") - datetime.now(UTC) - timedelta(hours=36)).total_seconds() < 60
    assert parse_expiry("Never") is None


@pytest.mark.parametrize(
    "text",
    ["30", "21310301", "2131-03-01T18:00", "01/03/2131", "2131-02-30", "3M", "0d", "9999999d", ""],
)
def test_what_names_no_one_moment_is_refused(text):
    with pytest.raises(InputError, match="does not name one moment"):
        parse_expiry(text)


def test_the_commands_keep_the_date_where_an_earlier_release_cannot_overlook_it():
    command = "invite", "run", "north", "--address=localhost:7"
    assert "has passed" in fedgant(*command, "--expires=2020-01-01", code=2)
    assert not Path("run").exists()
    assert "expires on 2131-03-01 at 23:59:59 UTC" in fedgant(*command, "--expires=2131-03-01")
    invites, token = RunFolder(Path("run")).invite_list, read_invite(Path("north.invite")).token
    (stored,) = json.loads(invites.path.read_text())
    assert stored["token_sha256"] == f"{hash_token(token)} until 2131-03-01T23:59:59Z"
    assert "never expires" in fedgant("renew", "run", "north", "--expires=never")
    assert json.loads(invites.path.read_text()) == [stored | {"token_sha256": hash_token(token)}]
    assert "The invited are north" in fedgant("renew", "run", "south", "--expires=1d", code=2)
    fedgant("revoke", "run", "north")
    assert "is revoked" in fedgant("renew", "run", "north", "--expires=1d", code=2)


def test_an_expiry_ends_open_calls_and_keeps_the_seat():
    with coordinator() as served:
        north = served.invite("north")
        stream = CoordinatorStub(served.dial(north)).WatchStatus(pb.WatchStatusRequest())
        next(stream)
        renew(served.folder, "north", PAST)
        served.seat("south")
        with pytest.raises(grpc.RpcError, match=REFUSAL):
            next(stream)
        with pytest.raises(InputError, match=REFUSAL):
            take_part(north)
        with pytest.raises(InputError, match=REFUSAL):
            open_source(str(next(Path().glob("*.invite")))).now()
        with pytest.raises(grpc.RpcError, match="seats kept for north"):
            served.seat("east")
        assert "(invited: north (invite expired))" in served.status().waiting_for


def test_a_renewal_in_mid_run_costs_the_client_nothing():
    lines = []
    with coordinator({"federation.rounds": 2}) as served, ThreadPoolExecutor() as pool:
        north, south = served.invite("north"), served.seat("south")
        renew(served.folder, "north", datetime.now(UTC) + timedelta(days=2))
        client = pool.submit(take_part, north, lines, data=write_folder("site", bag=9, trouser=9))
        task = south.await_task("TRAIN", 1)
        eventually(lambda: served.status().rounds[0].reported)
        renew(served.folder, "north", PAST)
        south.push(task, south.filled(task, 0))
        task = south.await_task("TRAIN", 2)
        south.push(task, south.filled(task, 0))
        eventually(lambda: "Waiting for that for up to 30m" in "".join(lines))
        assert served.status().waiting_for == "north (invite expired) to report in round 2"
        eventually(lambda: "north expired on 2020-02-03" in served.folder.log.read_text())
        renew(served.folder, "north", None)
        client.result()
        assert [list(round_.reported) for round_ in served.status().rounds] == [
            ["north", "south"]
        ] * 2
    for log in (served.folder.log.read_text(), "\n".join(lines)):
        assert "Warning: The invite of north expires on" in log
        assert "no longer expires" in log


def test_a_diff_whose_upload_an_expiry_cuts_is_not_trained_again():
    model, lines, cuts = "support.models:larger_than_a_message", [], [PAST]
    changes = {"federation.clients": 1, "federation.rounds": 1, "training.lr": 0.001}
    with coordinator(changes | {"model": model}) as served, ThreadPoolExecutor() as pool:
        box = Middlebox(("127.0.0.1", served.tls.port), bits_per_second=4e8)
        box.on_carry = lambda: (
            box.up.carried > 1 << 20 and cuts and renew(served.folder, "north", cuts.pop())
        )
        with box.listening(socket.create_server(("127.0.0.1", 0))) as port:
            north = served.invite("north", address=Address("127.0.0.1", port))
            site = write_folder("site", bag=9, trouser=9)
            client = pool.submit(take_part, north, lines, data=site, model=model, epochs=1)
            eventually(lambda: "Waiting for that" in "".join(lines) or client.done())
            assert not served.status().rounds[0].reported
            renew(served.folder, "north", None)
            assert client.result().count("epoch 1/1") == 1


def test_a_round_that_fails_for_an_expiry_says_so():
    changes = {"federation.clients": 1, "federation.round_timeout": 1}
    with coordinator(changes) as served:
        served.seat_invited("north")
        renew(served.folder, "north", PAST)
        assert "north: the invite has expired" in eventually(lambda: served.status().error)


def test_a_client_waits_for_a_renewal_no_longer_than_for_a_coordinator(monkeypatch):
    monkeypatch.setattr(retries, "OUTAGE_SECONDS", 0.2)
    with coordinator() as served, ThreadPoolExecutor() as pool:
        north, site = served.invite("north"), write_folder("site", bag=9, trouser=9)
        client = pool.submit(take_part, north, data=site, wait=0.2)
        eventually(lambda: served.status().clients)
        renew(served.folder, "north", PAST)
        served.seat("south")
        with pytest.raises(InputError, match=f"{REFUSAL}.* Gave up"):
            client.result()
