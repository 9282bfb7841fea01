"""`fedgant dashboard` and `run --dashboard` as processes, against real runs and in a browser."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from fedgant.cli import following
from fedgant.cli.dashboard.command import show_dashboard
from fedgant.common.documents.report import read_report
from fedgant.common.errors import InputError
from fedgant.common.wire import watching
from fedgant.common.wire.network import Address
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub
from fedgant.server.access import invites
from support.browser import STICKING_OUT, texts
from support.commands import QUICK, await_output, eventually, fedgant, flags, free_port
from support.dashboards import HOSTILE, fetch, training
from support.wire import HandClient, coordinator

ANY_PORT = "127.0.0.1:0"


def url_of(command):
    return await_output(command, r"dashboard is at (http://\S+/)")[1]


def page_with(command, words):
    address = Address.parse(urlsplit(url_of(command)).netloc)
    return eventually(lambda: words in (text := fetch(address).text) and text)


def test_a_run_is_followed_across_a_restart_and_each_invite_shows_its_own(launch, tab):
    mine, other = HOSTILE[:2]
    port = free_port()
    serving = {"port": port, "trust": "invited"}

    def report(client, number, loss):
        task = client.await_task("TRAIN", number)
        diff = client.filled(task, loss / 1000)
        assert client.push(task, diff, epoch_losses=[loss]) == "ACCEPTED"

    def seat(served, name):
        return HandClient(CoordinatorStub(served.dial(held[name][1])), name, 16)

    with coordinator(**serving) as served:
        held = {}
        for name, role in ((mine, "client"), (other, "client"), ("auditor", "watcher")):
            earlier = set(Path().glob("*.invite"))
            destination = served.invite(name, role, served.address)
            held[name] = (set(Path().glob("*.invite")) - earlier).pop(), destination
        member, auditor = (
            launch("dashboard", held[name][0], "--listen", ANY_PORT) for name in (mine, "auditor")
        )
        tab.goto(url_of(auditor))
        tab.evaluate("window.isSameVisit = true")
        expect(tab.locator("h1")).to_have_text("Clients are joining")
        first, second = seat(served, mine), seat(served, other)
        report(first, 1, 0.00004)
        report(second, 1, 1.73)
        report(first, 2, 0.00004)
        expect(tab.locator("#waiting b")).to_contain_text("to report in round 2")
        assert tab.inner_text("#waiting b").startswith(other)
        assert {"0.0000400", "1.730"} < set(texts(tab, "#loss-by-site b"))
        assert tab.evaluate(STICKING_OUT) == []
        own = page_with(member, "to report in round 2")
        assert ("0.0000400" in own, "1.73" in re.sub("<[^>]*>", "", own)) == (True, False)
        assert held[mine][1].invite.token not in own
        invites.revoke(served.folder, mine)
        assert "All below is as it was at" in page_with(member, "has been revoked")
    expect(tab.locator("#lost")).to_contain_text("coordinator")
    with coordinator(**serving) as served:
        expect(tab.locator("#lost")).to_be_empty()
        expect(tab.locator("#amendments li")).to_contain_text([mine])
        report(seat(served, other), 2, 1.6)
        expect(tab.locator("h1")).to_have_text("The run is done")
    # A read-only invite is given no report, and the result outlasts the coordinator.
    assert tab.evaluate("isSameVisit")
    tab.reload()
    assert texts(tab, "h1, #lost, #report a") == ["", "The run is done"]
    assert tab.request.get(f"{tab.url}report.html").status == 404


def test_run_offers_the_page_and_then_the_shares_and_the_report(launch, tab):
    settings = flags(QUICK | {"scoring.budget": 1000})
    run = launch("run", "--out=run", *settings, "--dashboard-listen", ANY_PORT)
    tab.goto(url_of(run))
    expect(tab.locator("h1")).to_have_text("The run is done")
    await_output(run, "The dashboard is still at")
    report = read_report("run")
    for client in report.clients:
        (row,) = (row for row in texts(tab, "#shares tbody") if row.startswith(client.name))
        assert f"{client.share:.1%} {client.share_interval[0]:.1%} to" in row
    assert texts(tab, "#warnings li")[: len(report.notes)] == list(report.notes)
    tab.press("#open-report", "Enter")
    expect(tab.locator("h1")).to_have_text("Contribution report")
    # The folder's own page has generated images, which are the coordinator's alone.
    assert ("<img" in Path("run/report.html").read_text(), "<img" in tab.content()) == (True, False)
    os.kill(run.pid, signal.SIGINT)
    run.finish()

    said = fedgant("dashboard", "run", "--listen=0.0.0.0:0", "--exit-when-done")
    assert "with no password" in said
    assert "with no password" not in run.output


def test_it_starts_without_torch():
    check = "import sys, fedgant.cli.dashboard.command; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/none"], "There is no folder runs/none"),
        (["none.invite"], "Cannot read the invite none.invite"),
        (["127.0.0.1:1", "--listen=8050"], "'8050' has no port"),
        (["127.0.0.1:1", "--allow-host=https://a"], "is not an address"),
        (["127.0.0.1:1", "--state=none"], "There is no folder none"),
    ],
)
def test_bad_input_is_explained(arguments, message):
    assert message in fedgant("dashboard", "--listen", ANY_PORT, *arguments, code=2)


def test_a_port_in_use_is_named_before_a_run_starts():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        said = fedgant("run", "--out=run", "--dashboard-listen", listen, code=1)
    assert f"cannot listen on {listen}: Address already in use" in said
    assert not Path("run").exists()


def test_a_proxy_that_stops_taking_the_password_is_not_asked_again_and_again(monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_error(407)

    def follow(*_, **__):
        yield following.Update(training({"north": 1.0}))
        watching.get("coordinator.invalid:443")

    def say(text, *_):
        assert "keeps trying" not in text

    monkeypatch.setattr("fedgant.cli.dashboard.command.say", say)
    monkeypatch.setattr(following.Source, "follow", follow)
    with HTTPServer(("127.0.0.1", 0), Refusing) as proxy:
        monkeypatch.setenv("grpc_proxy", f"http://nurse:old@127.0.0.1:{proxy.server_port}")
        monkeypatch.setenv("no_grpc_proxy", "")
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        with pytest.raises(InputError, match="HTTP 407"):
            show_dashboard("coordinator.invalid:443", ANY_PORT, (), None, False)
