"""Opening a channel to a coordinator, with an invite's token, and saying why that failed."""

import ssl
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPException, HTTPSConnection
from pathlib import Path
from typing import Any

import grpc

from fedgant.common.errors import FedgantError, InputError, ProxyLoginError
from fedgant.common.wire import failures
from fedgant.common.wire.invite import Invite, is_invite, read_invite
from fedgant.common.wire.network import Address, client_options
from fedgant.common.wire.proxy import Proxy, why_unused

_PROBE_SECONDS = 2.0


@dataclass(frozen=True)
class Destination:
    """A coordinator to call: its address, and any invite to it."""

    address: Address
    invite: Invite | None = None
    """With one the channel is TLS, and without one it is plaintext."""

    @classmethod
    def parse(cls, target: str) -> "Destination":
        if not is_invite(target) and ("/" not in target or "://" in target):
            return cls(Address.parse(target))
        invite = read_invite(Path(target))
        return cls(Address.parse(invite.address), invite)

    def open_channel(self) -> grpc.Channel:
        return self.with_token(self.dial())

    def dial(self) -> grpc.Channel:
        """A channel that shows no token, so that callers with different invites can share it."""
        address, invite = self.address, self.invite
        address.check_diallable()
        options: list[tuple[str, int | str]] = [*client_options()]
        proxy = Proxy.for_calls_to(address)
        options += proxy.channel_options() if proxy else [("grpc.enable_http_proxy", 0)]
        # The scheme keeps a host called `unix` or `xds` from being read as one.
        target = f"dns:///{address}"
        if not invite:
            return grpc.insecure_channel(target, options)
        if invite.server_name:
            options.append(("grpc.ssl_target_name_override", invite.server_name))
        authority = invite.authority.encode() if invite.authority else None
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(authority), options)

    def with_token(self, channel: grpc.Channel) -> grpc.Channel:
        invite = self.invite
        return grpc.intercept_channel(channel, Bearer(invite.token)) if invite else channel

    def explain_unreachable(self, error: grpc.RpcError | None = None) -> str:
        address, proxy = self.address, Proxy.for_calls_to(self.address)
        advice, cause = f"No coordinator answers at {address}.", self.cause(error)
        if cause and cause != why_unused(address):
            return f"{advice} {cause}"
        route = f"{proxy} applies; no_proxy={address.host} bypasses it." if proxy else cause
        return f"{advice} Check the address, and that it is running. {route}".rstrip()

    def cause(self, error: grpc.RpcError | None) -> str:
        """A sentence on what a proxy at either end has to do with a failure, if anything."""
        address, proxy = self.address, Proxy.for_calls_to(self.address)
        if status := failures.web_status(error):
            return failures.explain_web_status(status, address)
        if proxy and (status := failures.tunnel_status(error)):
            return proxy.explain(status, address)
        if proxy and failures.is_unconnected(error):
            return f"{proxy} cannot be reached. Check that variable."
        return why_unused(address)

    def mismatch(self, error: grpc.RpcError, has_answered: bool = False) -> FedgantError | None:
        """Explains a failure that waiting will not fix, such as a wrong certificate.

        It returns None for any other failure. Where the coordinator `has_answered` before, a wrong
        certificate or a page may be a captive portal's, which passes.
        """
        address, proxy = self.address, Proxy.for_calls_to(self.address)
        status = failures.tunnel_status(error) or failures.web_status(error)
        if status == 407:
            return ProxyLoginError(self.cause(error))
        if status == 413 or (status and not (has_answered or failures.may_pass(status))):
            return InputError(self.cause(error))
        if status or (has_answered and self.invite):
            return None
        if failures.is_untrusted(error):
            return InputError(
                f"The certificate at {address} is not one that this invite trusts, so nothing was "
                "sent. The invite is for another run or, if it was made with --tls-ca, the "
                f"coordinator's --tls-cert is missing, has expired or is not for {address.host}. "
                "Behind a reverse proxy, an invite needs --tls-ca."
                + (f" {proxy} must not inspect TLS for this host." if proxy else "")
            )
        if failures.lacks_tls(error):
            return InputError(
                f"{address} does not speak TLS, so nothing was sent. Its coordinator must serve "
                "the folder that the invite was made in, and needs --listen-tls beside --insecure."
            )
        if failures.lacks_http2(error):
            return InputError(
                f"The server at {address} does not speak HTTP/2, which gRPC needs. Check the "
                "address. A reverse proxy must have HTTP/2 turned on."
            )
        if not (self.invite or failures.is_unconnected(error)) and self._speaks_tls(proxy):
            return InputError(
                f"The coordinator at {address} takes only invited callers. Ask its operator for "
                "an invite, and give that file in place of the address."
            )
        return None

    def _speaks_tls(self, proxy: Proxy | None) -> bool:
        # Nothing is sent, so any certificate will do.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        hop = proxy.address if proxy else self.address
        probe = HTTPSConnection(hop.host, hop.port, timeout=_PROBE_SECONDS, context=context)
        if proxy:
            probe.set_tunnel(self.address.host, self.address.port, proxy.headers)
        try:
            with closing(probe):
                probe.connect()
        except (OSError, UnicodeError, HTTPException):
            return False
        return True


class Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds an invite's token to every call."""

    def __init__(self, token: str) -> None:
        self._header = "authorization", f"Bearer {token}"

    def _intercept(self, *arguments: Any, **_: Any) -> Any:
        continuation, details, request = arguments
        metadata = [*(details.metadata or ()), self._header]
        return continuation(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept
