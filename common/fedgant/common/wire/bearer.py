"""Shows an invite's token with every call.

gRPC's own call credentials do this too, but they are freed on a native thread that takes the GIL,
which can deadlock with a shutdown that holds it.
"""

from typing import Any

import grpc


class Bearer(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def __init__(self, token: str) -> None:
        self._header = "authorization", f"Bearer {token}"

    def _intercept(self, *arguments: Any, **_: Any) -> Any:
        continuation, details, request = arguments
        metadata = [*(details.metadata or ()), self._header]
        return continuation(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _intercept
    intercept_stream_unary = intercept_stream_stream = _intercept
