"""What every call passes through: the policy before it, and its errors after it."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol, TypeAlias
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health

from fedgant.common import limits
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.wire.chunks import DamagedTransferError, parse_upload, serialise
from fedgant.common.wire.invite import EXPIRED
from fedgant.server.access.policy import Call, Policy
from fedgant.server.logic.refusal import RefusalError, RefusalKind

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

INVITED_NAME: ContextVar[str | None] = ContextVar("INVITED_NAME")
"""Who makes the current call, by its credential. None on a plaintext listener."""
MEMBER: ContextVar[str | None] = ContextVar("MEMBER")
"""The same, but None for a read-only invite too. A member is shown less of the others."""

SEAT_CHECK: ContextVar[Callable[[], None]] = ContextVar("SEAT_CHECK", default=lambda: None)
"""Raises once the current call's client is shut out. A handler sets it, by the ticket."""

_LARGE_BYTES = 1 << 16
_Code = grpc.StatusCode
_CODES = {
    RefusalKind.INVALID: _Code.INVALID_ARGUMENT,
    RefusalKind.NAME_TAKEN: _Code.ALREADY_EXISTS,
    RefusalKind.FULL: _Code.RESOURCE_EXHAUSTED,
    RefusalKind.NOT_CURRENT: _Code.FAILED_PRECONDITION,
    RefusalKind.NOT_HELD: _Code.NOT_FOUND,
    RefusalKind.UNKNOWN_CALLER: _Code.UNAUTHENTICATED,
    RefusalKind.EXPIRED: _Code.UNAUTHENTICATED,
    RefusalKind.NOT_ALLOWED: _Code.PERMISSION_DENIED,
    RefusalKind.BUSY: _Code.UNAVAILABLE,
}
_WORTH_A_LOG_LINE = {
    RefusalKind.NAME_TAKEN,
    RefusalKind.FULL,
    RefusalKind.UNKNOWN_CALLER,
    RefusalKind.NOT_ALLOWED,
}


class GateHooks(Protocol):
    """What the gate reports refusals and faults to, and takes the time from."""

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[None]:
        """Raises TimeoutError once the coordinator has been serving for so long."""

    def note_refusal(self, name: str | None, text: str) -> None: ...

    def note_fault(self, error: Exception) -> None:
        """Is told of an error that is the coordinator's own, such as a full disk."""


class Gate(grpc.aio.ServerInterceptor):
    """Checks each call against the policy, and turns its errors into gRPC status codes."""

    def __init__(self, policy: Policy, hooks: GateHooks) -> None:
        self._policy = policy
        self._hooks = hooks
        self._chunk_lock = asyncio.Lock()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        handler = await continuation(handler_call_details)
        service, _, method = handler_call_details.method.rpartition("/")
        shown = dict(handler_call_details.invocation_metadata).get("authorization", "")
        call = Call(method, shown.removeprefix("Bearer "), service == f"/{health.SERVICE_NAME}")

        async def answer(raw_requests: AsyncIterator[bytes], context: Context) -> None:
            await self._answer(call, handler, raw_requests, context)

        # On the wire every call is a stream. As one, it can be refused before any of it is read.
        return grpc.stream_stream_rpc_method_handler(answer, response_serializer=serialise)

    async def _answer(
        self, call: Call, handler: Any, raw: AsyncIterator[bytes], context: Context
    ) -> None:
        name = None
        try:
            invitee = self._policy.authenticate(call)
            INVITED_NAME.set(name := invitee.name if invitee else None)
            MEMBER.set(name if invitee and invitee.role == "client" else None)
            with self._policy.permit(invitee, call):
                if not handler:
                    await context.abort(_Code.UNIMPLEMENTED, "There is no such method.")
                await self._exchange(call, handler, raw, context)
        except RefusalError as refusal:
            if refusal.kind in _WORTH_A_LOG_LINE:
                subject = f"{call.method:.40} from {unquote(context.peer())}"
                self._hooks.note_refusal(name, f"Refused {subject}: {refusal}")
            trailers = (EXPIRED,) if refusal.kind == RefusalKind.EXPIRED else ()
            await context.abort(_CODES[refusal.kind], str(refusal), trailers)
        except (InputError, DecodeError) as error:
            await context.abort(_Code.INVALID_ARGUMENT, str(error))
        except DamagedTransferError as error:
            await context.abort(_Code.DATA_LOSS, str(error))
        except (FedgantError, OSError) as error:
            self._hooks.note_fault(error)
            await context.abort(_Code.UNAVAILABLE, "The coordinator's disk has failed.")

    async def _exchange(
        self, call: Call, handler: Any, raw: AsyncIterator[bytes], context: Context
    ) -> None:
        """Passes a call's messages to and from its handler.

        The token is checked at each message, so a revoked or expired invite's calls end.
        """

        async def requests() -> AsyncIterator[Any]:
            messages, parse = aiter(raw), handler.request_deserializer
            while (message := await self._next_message(messages)) is not None:
                await self._yield_after_chunk(message)
                self._check_again(call)
                if call.is_health and len(message) > limits.MAX_LABEL_LENGTH:
                    raise InputError("There is no service with so long a name.")
                yield parse(message)
                if handler.stream_unary:
                    parse = partial(parse_upload, parse=handler.request_deserializer)
            self._check_again(call)

        async def respond(response: Any) -> None:
            self._check_again(call)
            await context.write(response)
            await self._yield_after_chunk(response)

        request: Any = requests()
        if not handler.request_streaming and (request := await anext(request, None)) is None:
            raise InputError("The call has no request.")
        if not handler.response_streaming:
            await respond(await (handler.unary_unary or handler.stream_unary)(request, context))
            return
        responses = (handler.unary_stream or handler.stream_stream)(request, context)
        # Health's Watch writes its own.
        if inspect.iscoroutine(responses):
            await responses
            return
        async with aclosing(responses):
            async for response in responses:
                await respond(response)

    def _check_again(self, call: Call) -> None:
        self._policy.authenticate(call)
        SEAT_CHECK.get()()

    async def _yield_after_chunk(self, message: Message | bytes) -> None:
        """Lets one chunk through in each pass of the event loop, to keep status calls quick."""
        if isinstance(message, bytes) and len(message) >= _LARGE_BYTES:
            async with self._chunk_lock:
                await asyncio.sleep(0)

    async def _next_message(self, messages: AsyncIterator[bytes]) -> bytes | None:
        try:
            async with self._hooks.timeout(limits.STALL_SECONDS):
                return await anext(messages, None)
        except TimeoutError:
            raise DamagedTransferError("stalled") from None
