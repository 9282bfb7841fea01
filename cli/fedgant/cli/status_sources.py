"""Where `fedgant status` gets a run's status: a coordinator, or a run folder."""

import contextlib
import math
import time
from collections.abc import Generator
from pathlib import Path

import grpc
from pydantic import ValidationError

from fedgant.common.dialling import Destination
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.invite import is_invite
from fedgant.common.status import RunStatus
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub

_ANSWER_SECONDS = 10.0
_FOLDER_POLL_SECONDS = 0.5


def statuses(target: str) -> Generator[RunStatus, None, None]:
    """The status now, and then each change until the run is over."""
    path = Path(target)
    if path.is_dir():
        return _from_folder(path)
    if not is_invite(target) and "/" in target and "://" not in target:
        raise InputError(f"There is no folder {target}. Give a run folder, an invite or HOST:PORT.")
    return _from_coordinator(Destination.parse(target))


def read_status(message: pb.RunStatus) -> RunStatus:
    try:
        status = RunStatus.from_proto(message)
    except ValidationError:
        status = None
    if not (status and _is_coherent(status)):
        raise FedgantError(
            "The coordinator sent a status that this fedgant cannot read. Install its version."
        )
    return status


def _is_coherent(status: RunStatus) -> bool:
    seconds = [round_.duration for round_ in status.rounds]
    seconds += [status.progress.seconds_left] if status.progress else []
    return (
        [round_.round for round_ in status.rounds] == list(range(1, len(status.rounds) + 1))
        and (status.phase != "done" or bool(status.rounds))
        and {entry.name for entry in status.contributions} <= {c.name for c in status.clients}
        and all(math.isfinite(figure or 0) for figure in seconds)
    )


def _from_coordinator(coordinator: Destination) -> Generator[RunStatus, None, None]:
    answered, address = False, coordinator.address
    try:
        with coordinator.open_channel() as channel:
            stub = CoordinatorStub(channel)
            # A call with a deadline first, so that a silent address is not waited on for ever.
            first = stub.GetStatus(pb.GetStatusRequest(), _ANSWER_SECONDS)
            answered = True
            yield (last := read_status(first.status))
            if not last.is_over:
                for response in stub.WatchStatus(pb.WatchStatusRequest()):
                    if (status := read_status(response.status)) != last:
                        yield (last := status)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise InputError(error.details()) from None
        if answered:
            raise FedgantError(f"The coordinator at {address} has gone away.") from None
        advice = f"{coordinator.explain_unreachable()} For a run that has ended, give its folder."
        raise coordinator.mismatch(error) or FedgantError(advice) from None


def _from_folder(path: Path) -> Generator[RunStatus, None, None]:
    # Imported here, so that asking a coordinator starts sooner.
    from fedgant.server.logic.attendance import UNKNOWN
    from fedgant.server.logic.overview import overview
    from fedgant.server.storage.finding import runs_below
    from fedgant.server.storage.run_folder import RunFolder

    folder = RunFolder(path)
    if not folder.holds_run:
        if not (runs := runs_below(path)):
            raise InputError(f"There is no run in {path}. Give the folder that a run wrote to.")
        folder = runs[0]
    last = None
    while not (last and last.is_over):
        if last:
            time.sleep(_FOLDER_POLL_SECONDS)
        attendance = UNKNOWN
        # Only the operator may read the invites.
        with contextlib.suppress(PermissionError):
            attendance = folder.roster.attendance(connected=None)
        status = overview(folder.store.load(), time.time(), attendance)
        if not status.is_over and folder.is_in_use() is False:
            waiting_for = "a coordinator: none is running, and the same command resumes the run"
            status = status.model_copy(
                update={"waiting_for": waiting_for, "progress": None, "deadline": None}
            )
        if status != last:
            yield (last := status)
