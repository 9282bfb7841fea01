"""The HTTP proxy that the environment names, and the words for what it refuses.

Calls take the route that gRPC would choose by itself, on which sites rely. The variables are read
here to explain a failure, and because gRPC misreads a password with a `/`, `#` or `?`.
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

_VARIABLES = "grpc_proxy", "https_proxy", "http_proxy"
_IGNORED = "HTTPS_PROXY", "HTTP_PROXY"
_EXCEPTIONS = "no_grpc_proxy", "no_proxy"
_FORM = "http://USER:PASSWORD@HOST:PORT"
_URL = re.compile(r"http://(?:(.*)@)?([^@/]+?)(?::(\d*))?(?:/[^@]*)?", re.DOTALL | re.IGNORECASE)
"""The last `@` ends the login, whatever that holds."""


@dataclass(frozen=True)
class Proxy:
    variable: str
    address: Address
    headers: dict[str, str] = field(repr=False)
    """Its password, if there is one."""

    @classmethod
    def for_calls_to(cls, target: Address) -> Self | None:
        return None if target.is_loopback or _exception_for(target) else cls.named()

    @classmethod
    def named(cls) -> Self | None:
        variable, url = _first_set(_VARIABLES)
        if not (match := _URL.fullmatch(url.rstrip())):
            return None
        login, host, port = match.groups("")
        try:
            address = Address.parse(f"{host}:{port or 443}")
        except InputError:
            return None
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
    """A sentence if the environment names a proxy that calls to this address go around.

    It never quotes a value, which may hold a password.
    """
    variable, url = _first_set(_VARIABLES + _IGNORED)
    if not url or target.is_loopback:
        return ""
    unused = f"The proxy in ${variable} is not used"
    if exception := _exception_for(target):
        return f"{unused}, since ${exception} covers {target.host}."
    if variable in _IGNORED:
        return f"{unused}. If this site needs it, set $https_proxy, in lower case."
    return "" if Proxy.named() else f"{unused}, since it does not have the form {_FORM}."


def _first_set(variables: tuple[str, ...]) -> tuple[str, str]:
    found = ((name, os.environ[name]) for name in variables if name in os.environ)
    return next(found, ("", ""))


def _exception_for(target: Address) -> str:
    """The variable by which this address is dialled directly, if any."""
    variable, entries = _first_set(_EXCEPTIONS)
    is_listed = any(_covers(entry.strip().lower(), target) for entry in entries.split(","))
    return variable if is_listed else ""


def _covers(entry: str, target: Address) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(target.host) in ipaddress.ip_network(entry, strict=False)
    return f".{target.host}".endswith(f".{entry.removeprefix('.')}") and bool(entry)
