"""`amend` and `revoke` against a real coordinator, and against whatever else holds its folder."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

from fedgant.cli.amend import amend_run, readmit
from fedgant.cli.invite import revoke_invite
from fedgant.client.amendments import Amendments
from fedgant.client.validation import InvalidResponseError
from fedgant.common.config.loader import load_settings
from fedgant.common.documents.amendment import ROUNDS
from fedgant.common.errors import FedgantError, InputError
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server import amend_requests
from fedgant.server.audit.history import history_problems
from fedgant.server.logic.state import Client
from fedgant.server.report.record import make_record
from fedgant.server.storage.lookup import check_folder, choose_folder
from fedgant.server.storage.serve_command import ServeCommand
from support.clients import take_part
from support.commands import eventually
from support.datasets import write_npz
from support.states import plan_for
from support.wire import OWN_DATA, code_of, coordinator

RUN = Path("run")
SMALL = {"data.shape": [1, 8, 8]}


def amend(*assignments):
    amend_run(RUN, [f"federation.{assignment}" for assignment in assignments])


def told(folder):
    return [amendment.what for amendment in folder.store.load().amendments]


@pytest.fixture
def stopped():
    with coordinator(SMALL) as served:
        served.seat("a")
    return served.folder


def test_several_keys_apply_all_or_none_and_are_stored_before_the_answer(capsys):
    with coordinator(SMALL | {"federation.clients": 3}) as served:
        a, b = served.seat("a"), served.seat("b")
        with pytest.raises(InputError, match="2 clients have joined"):
            amend("round_timeout=10m", "clients=1")
        assert told(served.folder) == []
        waiting = pb.NextTaskRequest(
            ticket=a.ticket, known=a.await_task("WAIT"), amendments_known=0
        )
        heartbeat = served.stub.NextTask.future(waiting, timeout=5)
        amend("round_timeout=10m", "quorum=2")
        assert len(told(served.folder)) == 1
        (made,) = heartbeat.result().amendments
        assert [(c.key, c.HasField("before"), c.after) for c in made.changes] == [
            ("federation.quorum", False, 2),
            ("federation.round_timeout", True, 600),
        ]
        assert [*served.status().amendments] == [made]
        amend("quorum=2", "clients=2")
        b.await_task("TRAIN", 1)
        amend("clients=2")
    assert "has those settings already" in capsys.readouterr().out
    assert told(served.folder)[1:] == ["lowered the number of seats from 3 to 2"]
    assert "Amended: the operator has lowered the number of seats" in served.folder.log.read_text()
    assert not served.folder.amend_requests()


def test_seats_must_fit_the_terms_of_pay_and_the_operator_hears_who_goes_unscored(capsys):
    terms = {"scoring.evidence": "samples", "scoring.max_share": 0.4, "federation.clients": 3}
    with coordinator(SMALL | terms | {"federation.quorum": 1}) as served:
        a = served.seat("a")
        with pytest.raises(InputError, match="2 members at 40% each cannot share"):
            amend("clients=2")
        amend_run(RUN, ["audition.timeout=0.1"])
        a.await_task("TRAIN", 1)
        amend("clients=4")
    assert "trains, but gets no score. It gets no payout." in capsys.readouterr().out


@pytest.mark.parametrize("is_live", [True, False])
def test_of_two_at_once_each_is_checked_against_the_other(stopped, is_live):
    def both():
        amend("clients=3")
        with ThreadPoolExecutor() as threads:
            return [threads.submit(amend, change) for change in ("quorum=3", "clients=2")]

    if is_live:
        with coordinator(SMALL):
            tries = both()
    else:
        tries = both()
    assert sorted(type(one.exception()).__name__ for one in tries) == ["InputError", "NoneType"]
    assert len(told(stopped)) == 2


def test_a_holder_that_takes_no_amendments_is_named_and_the_request_is_withdrawn(
    stopped, monkeypatch
):
    """A coordinator of an earlier release only holds the lock, as here."""
    monkeypatch.setattr(amend_requests, "ANSWER_SECONDS", 0.3)
    with stopped.claimed(), pytest.raises(FedgantError, match=r"Nothing is changed.* an older"):
        amend("quorum=1")
    assert not stopped.amend_requests()


def test_what_a_killed_command_has_left_never_overrides_a_later_one(stopped):
    def leave(file, expires, **event):
        request = {"event": event | {"at": 0}, "expires": expires}
        stopped.amend_request(file).write_text(json.dumps(request))

    leave("1.asked", 1, kind="client-revoked", name="a")
    recent = f"{time.time_ns()}{'f' * 32}.asked"
    leave(recent, time.time() + 600, kind="settings-amended", values={"federation.quorum": 2})
    stopped.amend_request("2.taken").write_text('{"eve')
    (half := stopped.amend_request("3.asked.partial")).touch()
    os.utime(half, (0, 0))
    amend("quorum=1")
    assert told(stopped) == [
        "changed the quorum from a majority to 2",
        "lowered the quorum from 2 to 1",
    ]
    assert not half.exists()


def test_a_coordinator_that_starts_meanwhile_waits_and_still_finds_its_run(stopped):
    settings, is_editing = load_settings(None, defaults=OWN_DATA | SMALL), threading.Event()

    def edit():
        with stopped.unless_in_use() as is_free:
            assert is_free
            is_editing.set()
            time.sleep(1.3)

    with ThreadPoolExecutor() as threads:
        threads.submit(edit)
        assert is_editing.wait(30)
        assert choose_folder(Path.cwd(), settings, []).path == stopped.path
        with stopped.claimed(), stopped.unless_in_use() as is_free:
            assert not is_free


def test_a_resume_takes_any_value_that_the_run_has_had_and_says_how_to_get_another(stopped, logged):
    def resume(**changes):
        changes = {f"federation.{key}": value for key, value in changes.items()}
        settings = load_settings(None, defaults=OWN_DATA | SMALL | changes)
        is_chosen = choose_folder(Path.cwd(), settings, []).path == stopped.path
        check_folder(stopped, settings, [], allow_finished=False)
        return is_chosen

    amend("round_timeout=10m", "quorum=2")
    amend("round_timeout=20m")
    assert all([resume(), resume(round_timeout="10m"), resume(round_timeout=1200, quorum=2)])
    line = r"first run: fedgant amend \S+ --set federation.round_timeout=300$"
    with pytest.raises(InputError, match=f"was 1200.0, is now 300.0\n.*{line}"):
        resume(round_timeout="5m")
    assert "--set federation.round_timeout=300" in logged[-1]
    # Patience cannot be amended, and the client that has joined would do no third round.
    for changes in ({"round_timeout": "5m", "patience": 3}, {"rounds": 3}):
        with pytest.raises(InputError) as refusal:
            resume(**changes)
        assert "fedgant amend" not in str(refusal.value)


def test_a_client_without_an_invite_is_shut_out_of_open_calls_and_after_a_restart(capsys):
    with coordinator(SMALL) as served:
        a, b = served.seat("a"), served.seat("b")
        task, resume = a.await_task("TRAIN", 1), threading.Event()
        upload = b.start_push(task, diff := b.filled(task, 0.001), resume)
        waiting = pb.NextTaskRequest(ticket=b.ticket, known=task)
        heartbeat = served.stub.NextTask.future(waiting, timeout=8)
        revoke_invite(RUN, "b")
        resume.set()
        for call in (upload.result, heartbeat.result, lambda: b.pull(task)):
            assert code_of(call) == grpc.StatusCode.UNAUTHENTICATED
        assert a.push(task, diff) == "ACCEPTED"
        a.await_task("TRAIN", 2)
        assert [client.revoked for client in served.status().clients] == [False, True]
    assert "A round now needs 1 diff." in capsys.readouterr().out
    with coordinator(SMALL) as served:
        assert code_of(lambda: served.seat("b")) == grpc.StatusCode.UNAUTHENTICATED
        readmit(RUN, "b")
        served.seat("b").await_task("TRAIN", 2)
    assert told(served.folder) == ["shut out b", "let b back in"]


def test_a_revoked_invite_and_its_replacement_are_amendments_too():
    with coordinator(SMALL) as served:
        served.seat_invited("a")
        revoke_invite(RUN, "a")
        eventually(lambda: told(served.folder) == ["shut out a"])
        with pytest.raises(InputError, match="a new one from `fedgant invite`"):
            readmit(RUN, "a")
        served.seat_invited("a").await_task("WAIT")
    assert told(served.folder) == ["shut out a", "let a back in"]


def test_a_client_that_is_invited_again_after_the_rounds_gets_the_results():
    with coordinator(SMALL | {"federation.rounds": 1}) as served:
        a, _ = served.seat("a"), served.seat_invited("b")
        task = a.await_task("TRAIN", 1)
        revoke_invite(RUN, "b")
        assert a.push(task, a.filled(task, 0.001)) == "ACCEPTED"
        a.await_task("COLLECT")
        served.seat_invited("b").await_task("COLLECT")
    charter, history = served.folder.store.read()
    assert told(served.folder) == ["shut out b"]
    # As a later result of `fedgant score` has it.
    again = next(event for event in history if getattr(event, "name", None) == "b")
    record = make_record(charter, [*history, again], charter.settings.scoring, False, None)
    assert [*history_problems(record)] == []


def test_a_client_of_an_earlier_release_is_never_asked_for_an_added_round():
    """It gives no max_rounds, like this one."""
    with coordinator(SMALL) as served:
        old = served.seat("old")
        with pytest.raises(InputError, match="old joined under a fedgant too old"):
            amend("rounds=3")
        revoke_invite(RUN, "old")
        amend("rounds=3")
        readmit(RUN, "old")
        for call in (lambda: served.seat("other"), lambda: old.await_task("WAIT")):
            with pytest.raises(
                grpc.RpcError, match="from 2 rounds to 3, and this client's fedgant"
            ):
                call()


def test_a_private_client_keeps_to_the_planned_rounds_and_to_its_own_limit():
    plan = plan_for(load_settings(None, ["privacy.epsilon=3", "scoring.evidence=none"]))
    raised = pb.Amendment(phase="training", at="now", changes=[{"key": ROUNDS, "after": 20}])
    for max_rounds, most in ((None, 8), (30, 8), (5, 5)):
        (amendments := Amendments(plan, max_rounds)).hear([raised])
        assert amendments.rounds == most


def test_a_client_keeps_to_its_own_limit_whatever_the_coordinator_says(monkeypatch):
    site = write_npz("site.npz", bag=8, sneaker=8)
    monkeypatch.setattr(amend_requests, "problems_with", lambda *_: [])
    monkeypatch.setattr(Client, "max_rounds", property(lambda _: 9, lambda *_: None))
    with coordinator(SMALL | {"federation.rounds": 1}) as served, ThreadPoolExecutor() as threads:
        client = threads.submit(take_part, served.address, data=site, max_rounds=1)
        eventually(lambda: served.status().clients or client.done())
        amend("rounds=2", "clients=1")
        with pytest.raises(InvalidResponseError, match="it asks for round 2 of 1"):
            client.result()
        with pytest.raises(InputError, match="has 2 rounds, and --max-rounds is 1"):
            take_part(served.address, data=site, max_rounds=1)


def test_bad_input_is_explained(stopped):
    for path, assignments, words in [
        ("run", [], "Say what to change"),
        ("nowhere", ["federation.quorum=1"], "There is no run in nowhere"),
        ("run", ["federation.quorum"], "is not KEY=VALUE"),
        ("run", ["quorum=1"], "quorum is not a setting. Only federation.quorum"),
        ("run", ["federation={quorum: 1}"], "federation is a section"),
        ("run", ["federation.rounds=1.5"], "federation.rounds: should be a valid integer"),
        ("run", ["federation.rounds=null"], "federation.rounds: should be a valid integer"),
        ("run", ["federation.round_timeout=0"], "is not a duration"),
    ]:
        with pytest.raises(InputError, match=words):
            amend_run(Path(path), assignments)
    ServeCommand(directory=".", arguments=(), listen=None).write(stopped.serving)
    for command in (lambda: amend("clients=3"), lambda: revoke_invite(RUN, "a")):
        with pytest.raises(InputError, match="belongs to `fedgant run`"):
            command()
    assert told(stopped) == []
    assert not Path("nowhere").exists()
