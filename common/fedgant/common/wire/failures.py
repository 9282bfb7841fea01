"""Reading a failed call. gRPC gives most causes only in words, and all of those are here."""

import re
from collections.abc import Iterable

import grpc

from fedgant.common.wire.invite import EXPIRED
from fedgant.common.wire.network import Address

_Code = grpc.StatusCode
_OUTAGES = {_Code.UNAVAILABLE, _Code.DEADLINE_EXCEEDED, _Code.CANCELLED, _Code.INTERNAL}
_OK = 200


def _find(pattern: str, error: grpc.RpcError | None) -> re.Match[str] | None:
    return re.search(pattern, error.details() or "") if error else None


def is_outage(error: grpc.RpcError) -> bool:
    """Whether the call failed on its way, so that the coordinator has refused nothing."""
    is_cut = bool(_find("^Stream removed", error))
    return error.code() in _OUTAGES or is_cut or web_status(error) is not None


def has_expired(error: grpc.RpcError) -> bool:
    """Whether the coordinator has refused an invite that a renewal would bring back."""
    trailers: Iterable[object] = error.trailing_metadata() or ()
    return EXPIRED in trailers


def is_untrusted(error: grpc.RpcError) -> bool:
    pattern = "CERTIFICATE_VERIFY_FAILED|Hostname Verification|not in peer certificate"
    return bool(_find(pattern, error))


def lacks_tls(error: grpc.RpcError) -> bool:
    return bool(_find("WRONG_VERSION_NUMBER", error))


def lacks_http2(error: grpc.RpcError) -> bool:
    return bool(_find("NO_APPLICATION_PROTOCOL|missing selected ALPN", error))


def is_unconnected(error: grpc.RpcError | None) -> bool:
    """Whether not even the first hop was reached."""
    pattern = "Failed to connect to remote host|Connection refused|errors resolving|DNS resolution"
    return bool(_find(pattern, error))


def tunnel_status(error: grpc.RpcError | None) -> int | None:
    """The HTTP status with which a site's proxy has refused a tunnel."""
    match = _find(r"HTTP proxy returned response code (\d{3})", error)
    return int(match[1]) if match else None


def web_status(error: grpc.RpcError | None) -> int | None:
    """The HTTP status of an answer that is not gRPC, as a reverse proxy gives by itself."""
    if match := _find(r"^Received http2 header with status: (\d{3})", error):
        return int(match[1])
    is_page = _find(r"^Stream removed \(Data frame with END_STREAM", error)
    return _OK if is_page else None


def may_pass(status: int) -> bool:
    """Whether an HTTP status is that of a coordinator that is away or busy."""
    return status >= 500 or status in (408, 429)


def explain_web_status(status: int, address: Address) -> str:
    server = f"The web server at {address}"
    if status == 413:
        return (
            f"{server} refuses an upload as too large (HTTP 413). Ask the run's operator to lift "
            "its limit, which in nginx is `client_max_body_size 0`. Then run this again."
        )
    if status in (502, 503, 504):
        return f"{server} works, but gets no answer from a coordinator behind it (HTTP {status})."
    if may_pass(status):
        return f"{server} has not passed the call on (HTTP {status})."
    return (
        f"{server} answers with a page of its own (HTTP {status}), and not with gRPC. Check the "
        "address. A reverse proxy must pass /fedgant.v1.Coordinator/ on, with no login of its own."
    )
