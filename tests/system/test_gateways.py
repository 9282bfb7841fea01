"""A site behind the real squid, with a password, and its coordinator behind the real nginx."""

import base64
import contextlib
import itertools
import json
import re
from http.client import HTTPConnection
from urllib.parse import quote

import pytest

from support.commands import await_output, eventually, flags
from support.datasets import write_folder
from support.gateways import NAME, PASSWORD, PROXY, Nginx, await_port, command_on, needs, network
from support.wire import OWN_DATA

pytestmark = needs("squid", "nginx", "openssl")

MODEL = "support.models:larger_than_a_message"
ROUNDS = 5
SETTINGS = OWN_DATA | {
    "federation.clients": 1,
    "federation.rounds": ROUNDS,
    "federation.max_norm_ratio": "null",
    "model": MODEL,
    "training.lr": 0.001,
}
LOGIN = f"http://nurse:{PASSWORD}@{PROXY}:3128"
PASS = "grpc_pass grpcs://fedgant;"


class Setup:
    def __init__(self, hosts, folder, stack):
        self.hosts, self.folder, self._stack = hosts, folder, stack
        self._numbers = itertools.count()
        self.nginx = Nginx(hosts.outside, hosts.folder)

    def start(self, host, *arguments, **variables):
        title = f"command-{next(self._numbers)}"
        command = command_on(host, self.folder, title, arguments, **variables).start()
        self._stack.callback(command.kill)
        return command

    def at_site(self, *arguments, **variables):
        return self.start(self.hosts.site, *arguments, **(variables or {"https_proxy": LOGIN}))

    def status(self, code, target="north.invite", **variables):
        output = self.at_site("status", target, **variables).finish(code)
        assert "s3cr3t" not in output
        return output

    def invite_with(self, **changes):
        content = json.loads((self.folder / "north.invite").read_text())
        (self.folder / "changed.invite").write_text(json.dumps(content | changes))
        return "changed.invite"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateways")
    with network() as hosts, contextlib.ExitStack() as stack:
        made = Setup(hosts, folder, stack)
        where = f"--address={NAME}:443", f"--tls-ca={made.nginx.authority}"
        invite = "invite", "run", "north", *where, "--upstream=127.0.0.1:50051"
        made.advice = made.start(hosts.outside, *invite).finish()
        made.serve = made.start(hosts.outside, "serve", "--out=run", *flags(SETTINGS))
        made.nginx.start(folder / "run")
        stack.callback(made.nginx.stop)
        await_port(hosts.outside, 50051)
        yield made


@pytest.fixture
def setup(shared):
    yield shared
    if shared.nginx.is_changed:
        shared.nginx.reload()


def test_the_printed_command_listens_where_nginx_dials(setup):
    assert re.search(r"fedgant serve --out run( --listen 127.0.0.1:50051)?\n", setup.advice)


@pytest.mark.parametrize(
    "variables",
    [
        {"https_proxy": LOGIN, "no_proxy": "localhost, .hospital.example,10.0.0.0/8"},
        {"http_proxy": f"http://nurse:{quote(PASSWORD, safe='')}@{PROXY}:3128/"},
    ],
)
def test_a_password_works_as_it_is_or_encoded(setup, variables):
    assert "Run " in setup.status(0, **variables)


@pytest.mark.parametrize(
    ("variables", "code", "expected"),
    [
        ({"https_proxy": LOGIN.replace("@:", "!")}, 2, "does not accept the user name and"),
        ({"https_proxy": f"http://{PROXY}:3128"}, 2, "wants a password"),
        ({"https_proxy": LOGIN.replace("3128", "1")}, 1, "in $https_proxy cannot be reached"),
        ({"https_proxy": LOGIN, "no_proxy": "example.org"}, 1, "since $no_proxy covers"),
    ],
)
def test_a_wrong_variable_is_told_from_a_coordinator_that_is_down(setup, variables, code, expected):
    assert expected in setup.status(code, **variables)


def test_the_dashboard_shows_the_run_and_not_the_password(setup):
    def page():
        with contextlib.closing(HTTPConnection("127.0.0.1", 8050)) as browser:
            browser.request("GET", "/")
            return browser.getresponse().read().decode()

    dashboard = setup.at_site("dashboard", "north.invite")
    await_port(setup.hosts.site, 8050)
    eventually(lambda: "1 of 1 client to join" in setup.hosts.site.call(page), patience=60)
    assert "s3cr3t" not in setup.hosts.site.call(page)
    dashboard.kill()


def test_a_refused_port_is_told_from_a_coordinator_that_is_down(setup):
    refused = setup.status(2, setup.invite_with(address=f"{NAME}:50051"))
    assert f"refuses to connect to {NAME}:50051 (HTTP 403)" in refused
    down = setup.status(1, setup.invite_with(address=f"{NAME}:444"))
    assert "works, but cannot reach that address" in down


def test_nobody_gets_past_nginx_without_an_invite(setup):
    assert "no invite of this run's" in setup.status(2, setup.invite_with(token="x" * 43))
    assert "takes only invited callers" in setup.status(2, f"{NAME}:443")


@pytest.mark.parametrize(
    ("old", "new", "code", "expected"),
    [
        (PASS, "return 401;", 2, "a page of its own (HTTP 401)"),
        (PASS, "return 200 Welcome;", 2, "a page of its own (HTTP 200)"),
        (" http2", "", 2, "does not speak HTTP/2"),
        ("fedgant/run.pem", "fedgant/ca.pem", 1, "no answer from a coordinator behind it"),
    ],
)
def test_a_wrong_config_of_nginx_is_named(setup, old, new, code, expected):
    setup.nginx.reload(old, new)
    assert expected in setup.status(code)


def test_a_run_outlasts_a_size_limit_restarts_and_reloads(setup):
    """It ends the shared run, so it comes last."""
    site = write_folder(setup.folder / "site", bag=9, trouser=9)
    join = "join", "north.invite", f"--data={site}", f"--model={MODEL}", "--epochs=1"
    setup.nginx.reload("client_max_body_size 0;")
    assert "too large (HTTP 413)" in setup.at_site(*join).finish(2)
    setup.nginx.reload()

    client = setup.at_site(*join, https_proxy=LOGIN, GRPC_VERBOSITY="DEBUG")
    await_output(client, "Round 1: the coordinator has the diff")
    setup.serve.kill()
    await_output(client, "no answer from a coordinator behind it")
    setup.nginx.reload(PASS, "return 404;")
    await_output(client, "a page of its own")
    setup.nginx.stop()
    await_output(client, "works, but cannot reach that address")
    setup.nginx.start(setup.folder / "run")
    setup.serve.start()
    await_output(client, "Reconnected")
    setup.nginx.reload()
    assert "sending the diff from before the restart" in client.finish()
    setup.serve.finish()

    status = json.loads(setup.start(setup.hosts.outside, "status", "run", "--json").finish())
    assert [round_["reported"] for round_ in status["rounds"]] == [["north"]] * ROUNDS
    assert min(round_["bytes_up"] for round_ in status["rounds"]) > 4 << 20
    secrets = b"s3cr3t", base64.b64encode(b"nurse:s3cr3t")
    files = [path for path in setup.folder.rglob("*") if path.is_file()]
    assert [path for path in files if any(map(path.read_bytes().__contains__, secrets))] == []
