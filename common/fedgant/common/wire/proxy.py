"""The HTTP proxy that the environment names, and the words for what it refuses.

gRPC makes the tunnel, but is not left to read the variables. It knows only lower-case ones, and
silently goes around a proxy that has no scheme or whose password has an `@`, even as `%40`.
"""

import base64
import ipaddress
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import unquote_to_bytes

from fedgant.common.errors import InputError
from fedgant.common.wire.network import Address

_VARIABLES = "grpc_proxy", "https_proxy", "http_proxy", "HTTPS_PROXY", "HTTP_PROXY"
_EXCEPTIONS = "no_grpc_proxy", "no_proxy", "NO_PROXY"
_FORM = "http://USER:PASSWORD@HOST:PORT"
_URL = re.compile(r"(?:([a-z][a-z0-9]*)://)?(?:(.*)@)?([^@]*?)/?", re.DOTALL | re.IGNORECASE)


@dataclass(frozen=True)
class Proxy:
    variable: str
    address: Address
    headers: dict[str, str] = field(repr=False)
    """Its password, if there is one."""

    @classmethod
    def for_calls_to(cls, target: Address) -> Self | None:
        variable, url = _first_set(_VARIABLES)
        if not url or target.is_loopback or why_unused(target):
            return None
        _, login, place = _parts(url)
        try:
            address = Address.parse(place if re.search(r":\d+$", place) else f"{place}:80")
        except InputError:
            # The message never quotes the value, which may hold a password.
            raise InputError(f"${variable} does not name a proxy. Give it as {_FORM}.") from None
        secret = base64.b64encode(unquote_to_bytes(os.fsencode(login))).decode()
        return cls(variable, address, {"Proxy-Authorization": f"Basic {secret}"} if login else {})

    def __str__(self) -> str:
        return f"The proxy {self.address} in ${self.variable}"

    def channel_options(self) -> list[tuple[str, str]]:
        headers = [("grpc.http_connect_headers", f"{k}:{v}") for k, v in self.headers.items()]
        return [("grpc.http_proxy", f"http://{self.address}"), *headers]

    def explain(self, status: int, target: Address) -> str:
        """Says what its answer to a request for a tunnel means."""
        if status == 407 and self.headers:
            return (
                f"{self} does not accept the user name and password (HTTP 407). Check them, and "
                "write a % in either as %25. The proxy must offer Basic authentication."
            )
        if status == 407:
            return f"{self} wants a password (HTTP 407). Set ${self.variable} to {_FORM}."
        if status >= 500:
            return f"{self} works, but cannot reach that address (HTTP {status})."
        port = "" if target.port == 443 else ", or the run's operator to serve on port 443"
        return (
            f"{self} refuses to connect to {target} (HTTP {status}). Ask its administrator to "
            f"allow CONNECT to that host and port{port}. no_proxy={target.host} bypasses it."
        )


def why_unused(target: Address) -> str:
    """A sentence if the environment names a proxy that calls to this address go around."""
    (variable, url), (exceptions, entries) = _first_set(_VARIABLES), _first_set(_EXCEPTIONS)
    if not url or target.is_loopback:
        return ""
    if any(_covers(entry.strip().lower(), target) for entry in entries.split(",") if entry):
        return f"The proxy in ${variable} is not used, since ${exceptions} covers {target.host}."
    if _parts(url)[0].lower() not in ("", "http"):
        return f"The proxy in ${variable} is not used, since only an http:// one can be."
    return ""


def _first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    found = ((name, os.environ[name]) for name in variables if name in os.environ)
    return next(found, ("", ""))


def _parts(url: str) -> tuple[str, ...]:
    """The scheme, the login and the place. The last `@` ends the login, whatever that holds."""
    match = _URL.fullmatch(url.strip())
    assert match
    return match.groups("")


def _covers(entry: str, target: Address) -> bool:
    """gRPC applies no_proxy whatever it is told, so this must cover all that its own rule does."""
    with suppress(ValueError):
        if ipaddress.ip_address(target.host) in ipaddress.ip_network(entry, strict=False):
            return True
    return target.host.endswith(entry.removeprefix("*")) or entry == str(target)
