import contextlib
import socket

import pytest

from fedgant.cli.dashboard import watcher, web
from fedgant.common.errors import InputError
from fedgant.common.wire import http_server
from support.commands import eventually
from support.dashboards import Script, dashboard, fetch, training


@pytest.fixture(scope="module")
def address():
    with (
        contextlib.closing(Script()) as script,
        dashboard(script.watcher, names=["board.example.org"]) as server,
    ):
        script.tell(training({"north": 1.7, "south": 0.1}))
        yield server.address


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST.:9000", "127.0.0.1:1", "[::1]:8050", "board.example.org"]
)
def test_it_answers_through_a_tunnel_and_under_a_name_that_it_was_given(address, host):
    assert "north" in fetch(address, Host=host).text


@pytest.mark.parametrize(
    "host",
    ["example.org", "localhost.example.org", "127.0.0.1.example.org", "a@localhost", "[", ""],
)
@pytest.mark.parametrize("path", ["/", "/report.html"])
def test_another_host_name_gets_nothing(address, host, path):
    response = fetch(address, path, Host=host)
    assert (response.status, "north" in response.text) == (403, False)
    assert "--allow-host" in response.text


@pytest.mark.parametrize("hosts", [b"", b"Host: localhost\r\nHost: example.org\r\n"])
def test_a_request_needs_one_host(address, hosts):
    with socket.create_connection((address.host, address.port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\n" + hosts + b"\r\n")
        assert connection.recv(12).endswith(b"403")


@pytest.mark.parametrize("method", ["POST", "PUT", "DELETE", "OPTIONS"])
def test_it_is_read_only(address, method):
    response = fetch(address, method=method)
    assert (response.status, response.getheader("Allow")) == (405, "GET, HEAD")


def test_head_has_the_headers_alone(address):
    response = fetch(address, method="HEAD")
    assert (response.status, response.text) == (200, "")
    assert "default-src 'none'; script-src 'self'" in response.getheader("Content-Security-Policy")


@pytest.mark.parametrize("path", ["/report.html", "/site.py", "/../web.py", "/clients.html"])
def test_it_serves_no_other_file(address, path):
    assert fetch(address, path).status == 404


@pytest.mark.parametrize(
    "query",
    [
        "page=99&until=99&round=99&shares=99",
        "page=-1&until=x&round=1e3&sort=__class__&client=nobody",
        f"page={'9' * 4000}",
        "page=%C2%B2&find=%ff%00&state=%22",
    ],
    ids=range(4),
)
def test_an_odd_address_still_shows_the_run(address, query):
    assert "Training, round 3" in fetch(address, f"/?{query}").text


def test_a_long_address_is_refused(address):
    assert fetch(address, f"/?find={'a' * web.MOST_PATH_LENGTH}").status == 414


def test_connections_past_the_limit_are_closed_until_one_ends(script, monkeypatch):
    def answers():
        with contextlib.suppress(ConnectionError):
            return fetch(server.address).status == 200

    monkeypatch.setattr(http_server, "MOST_CONNECTIONS", 1)
    with dashboard(script.watcher) as server:
        with socket.create_connection((server.address.host, server.address.port)):
            assert not answers()
        eventually(answers)


def test_an_expired_invite_is_said_in_words_until_it_is_renewed(script, monkeypatch):
    monkeypatch.setattr(watcher, "_REFUSED_SECONDS", 0)
    with dashboard(script.watcher) as server:
        script.tell(status := training({"north": 1.7}))
        script.refuse(InputError("The invite has expired."))
        assert "The invite has expired. All below is as it was" in fetch(server.address).text
        script.tell(status)
        assert "expired" not in fetch(server.address).text
