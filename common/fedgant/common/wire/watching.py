"""Asking a coordinator for its status, once or as it changes."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress

import grpc

from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import InputError, UnreachableError
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.failures import is_outage
from fedgant.common.wire.status import read_change, read_status
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub

_ANSWER_SECONDS = 10.0
_QUIET_SECONDS = 5.0
"""After this long without a message, a watcher makes sure that the coordinator is still there."""
_TICK_SECONDS = 0.2


def get(
    target: str, brief: bool = False, site: str = "", round_number: int | None = None
) -> RunStatus:
    request = pb.GetStatusRequest(round=round_number, brief=brief, site=site)
    with _calling(Destination.parse(target), lambda: False) as stub:
        return read_status(stub.GetStatus(request, _ANSWER_SECONDS).status, round_number)


def watch(
    target: str, brief: bool, closed: threading.Event, answered: threading.Event
) -> Generator[RunStatus, None, None]:
    """The status now and after each change, until the run is over or `closed` is set.

    It sets `answered`, after which a failure counts as an outage, in a later call too.
    """
    with _calling(Destination.parse(target), answered.is_set) as stub:
        # A call with a deadline first, so that a silent address is not waited on for ever.
        first = stub.GetStatus(pb.GetStatusRequest(brief=brief), _ANSWER_SECONDS)
        answered.set()
        yield (last := read_status(first.status))
        if last.is_over:
            return
        for response in _responses(stub, brief, closed):
            if response.is_change:
                status = read_change(last, response.status)
            else:
                status = read_status(response.status)
            if status != last:
                yield (last := status)


def _responses(
    stub: CoordinatorStub, changes: bool, closed: threading.Event
) -> Iterator[pb.WatchStatusResponse]:
    """Ends the call if the coordinator falls silent, which gRPC's pings take minutes to notice."""
    call = stub.WatchStatus(pb.WatchStatusRequest(changes=changes))
    heard_at, ended = time.monotonic(), threading.Event()

    def guard() -> None:
        nonlocal heard_at
        while not (ended.wait(_TICK_SECONDS) or closed.is_set()):
            if time.monotonic() - heard_at > _QUIET_SECONDS:
                asked_at = time.monotonic()
                if not _answers(stub) and heard_at < asked_at:
                    break
                heard_at = time.monotonic()
        call.cancel()

    threading.Thread(target=guard, name="watch", daemon=True).start()
    try:
        for response in call:
            heard_at = time.monotonic()
            yield response
    except grpc.RpcError:
        if not closed.is_set():
            raise
    finally:
        ended.set()


def _answers(stub: CoordinatorStub) -> bool:
    """It makes the cheapest call that any watcher may, which a run refuses until it is done."""
    try:
        # The channel may have been closed meanwhile.
        with suppress(ValueError):
            stub.GetContributions(pb.GetContributionsRequest(), _ANSWER_SECONDS)
    except grpc.RpcError as error:
        return error.code() == grpc.StatusCode.FAILED_PRECONDITION
    return True


@contextmanager
def _calling(
    coordinator: Destination, has_answered: Callable[[], bool]
) -> Iterator[CoordinatorStub]:
    try:
        with coordinator.open_channel() as channel:
            yield CoordinatorStub(channel)
    except grpc.RpcError as error:
        refusals = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.NOT_FOUND
        if error.code() in refusals and not is_outage(error):
            raise InputError(error.details()) from None
        if has_answered():
            words = f"Lost the coordinator at {coordinator.address}. {coordinator.cause(error)}"
        else:
            words = coordinator.explain_unreachable(error)
            words += " For a run that has ended, give its folder."
        mismatch = coordinator.mismatch(error, has_answered())
        raise mismatch or UnreachableError(words.strip()) from None
