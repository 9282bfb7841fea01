"""The dashboard's web server. It answers only GET and HEAD, and only under the names it knows."""

import gzip
import ipaddress
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qsl

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.wire.http_server import HttpServer
from fedgant.common.wire.network import Address

MOST_PATH_LENGTH = 4096
_SILENCE_SECONDS = 30
_POLL_SECONDS = 0.1

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Response:
    text: str
    kind: str = "text/plain"
    code: HTTPStatus = HTTPStatus.OK
    headers: Mapping[str, str] = field(default_factory=dict)


Site = Callable[[str, Mapping[str, str]], Response]
"""Gives the response to a path and a query."""


class WebServer(HttpServer):
    site: Site

    def __init__(self, address: Address, names: Iterable[str]) -> None:
        """`names` are the hosts that a browser may call it by, beside localhost and any IP."""
        self._names = {"localhost", address.host, *names}
        try:
            super().__init__(address, _Handler)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", error)
            raise FedgantError(
                f"The dashboard cannot listen on {address}: {cause}. Give an address of this "
                "machine, with a port that is free."
            ) from None
        self.address = Address(*self.socket.getsockname()[:2])

    @property
    def url(self) -> str:
        own = self.address
        return f"http://{Address('localhost', own.port) if own.is_wildcard else own}/"

    @contextmanager
    def serving(self, site: Site) -> Iterator[None]:
        self.site = site
        threading.Thread(target=self.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield
        finally:
            self.shutdown()

    def answers_to(self, host: str) -> bool:
        """Whether a Host header is one that no other site's page can have (DNS rebinding).

        That takes a name of the other site's own, so any IP address is safe. So is any port, and
        a tunnel or Docker changes both.
        """
        try:
            name = Address.parse(host).host.removesuffix(".")
            return name in self._names or ipaddress.ip_address(name) is not None
        except (InputError, ValueError):
            return False

    def handle_error(self, request: Any, client_address: Any) -> None:
        # A browser hangs up whenever its reader moves on.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = _SILENCE_SECONDS

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if refusal := self._refusal():
            self._send(refusal)
        return not refusal

    def _refusal(self) -> Response | None:
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not self.server.answers_to(hosts[0]):
            return Response(
                "The dashboard does not answer to this host name. Open it as localhost or by its "
                "IP address, or start it with --allow-host NAME.\n",
                code=HTTPStatus.FORBIDDEN,
            )
        if self.command not in ("GET", "HEAD"):
            return Response(
                "The dashboard is read-only.\n",
                code=HTTPStatus.METHOD_NOT_ALLOWED,
                headers={"Allow": "GET, HEAD"},
            )
        if len(self.path) > MOST_PATH_LENGTH:
            return Response(
                f"An address has at most {MOST_PATH_LENGTH:,} characters.\n",
                code=HTTPStatus.REQUEST_URI_TOO_LONG,
            )
        return None

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        self._send(self.server.site(path, dict(parse_qsl(query))))

    def do_HEAD(self) -> None:
        self.do_GET()

    def _send(self, response: Response) -> None:
        content = response.text.encode()
        headers = _HEADERS | {"Content-Type": f"{response.kind}; charset=utf-8", **response.headers}
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            content, headers["Content-Encoding"] = gzip.compress(content, 4), "gzip"
        self.send_response(response.code)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def version_string(self) -> str:
        return "fedgant"

    def log_message(self, format: str, *args: Any) -> None:
        pass
