"""A coordinator that is stopped, or whose clock is set, blames no client for it."""

import contextlib
import os
import signal
import threading
import time
from datetime import datetime

import pytest

from fedgant.common.wire.network import Address
from fedgant.server.access.invites import revoke
from fedgant.server.live import ledger
from fedgant.server.storage.folders import RunFolder
from support.commands import await_output, eventually, flags
from support.wire import OWN_DATA, Served, coordinator


def test_a_stopped_coordinator_takes_the_upload_that_waited_for_it(launch, tmp_path):
    settings = OWN_DATA | {"federation.round_timeout": 4, "federation.max_norm_ratio": "null"}
    serve = launch("serve", "--out=run", "--listen=127.0.0.1:0", "--device=cpu", *flags(settings))
    address = Address.parse(await_output(serve, r"listens on (\S+),")[1])
    with contextlib.ExitStack() as stack:
        served = Served(RunFolder(tmp_path / "run"), address, stack)
        a, b = served.seat("a"), served.seat("b")
        task, resume = a.await_task("TRAIN", 1), threading.Event()
        diff = a.filled(task, 0)
        waiting = b.start_push(task, diff, resume)
        os.kill(serve.pid, signal.SIGSTOP)
        resume.set()
        time.sleep(4.5)
        os.kill(serve.pid, signal.SIGCONT)
        waiting.result()
        assert a.push(task, diff) == "ACCEPTED"
        assert served.status().rounds[0].reported == ["a", "b"]


@pytest.mark.parametrize(("system", "monotonic"), [(7200, 0), (-7200, 0), (7200, 7200)])
def test_a_leap_of_the_clocks_costs_no_deadline_seat_or_upload(monkeypatch, system, monotonic):
    real = time.time, time.monotonic
    with coordinator() as served:
        a, b = served.seat("a"), served.seat("b")
        task, resume = a.await_task("TRAIN", 1), threading.Event()
        diff = a.filled(task, 0)
        waiting = b.start_push(task, diff, resume)
        eventually(lambda: list(served.folder.path.rglob("*.partial")))
        monkeypatch.setattr(time, "time", lambda: real[0]() + system)
        monkeypatch.setattr(time, "monotonic", lambda: real[1]() + monotonic)
        eventually(lambda: "deadlines move by" in served.folder.log.read_text(), patience=10)
        status = served.status()
        assert [client.connected for client in status.clients] == [True, True]
        left = datetime.fromisoformat(status.deadline).timestamp() - time.time()
        assert left == pytest.approx(3600, abs=60)
        resume.set()
        waiting.result()
        assert a.push(task, diff) == "ACCEPTED"
        a.await_task("TRAIN", 2)
        status = served.status()
    assert (status.rounds[0].reported, status.ignored) == (["a", "b"], [])
    assert 0 < status.rounds[0].duration < 60


def test_round_one_waits_a_moment_for_an_invite_that_replaces_a_revoked_one(monkeypatch):
    with coordinator() as served:
        served.seat_invited("a")
        served.invite("b")
        eventually(lambda: "client=b Invited" in served.folder.log.read_text(), patience=10)
        revoke(served.folder, "b")
        eventually(lambda: "Its invite is revoked" in served.folder.log.read_text(), patience=10)
        assert "in case the revoked invite is replaced" in served.status().waiting_for
        monkeypatch.setattr(ledger, "REPLACEMENT_SECONDS", 0)
        eventually(lambda: served.status().phase == "training", patience=10)
