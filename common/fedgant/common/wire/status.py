"""A run's status over the network: as a message, and asking a coordinator for it."""

import math
from collections.abc import Generator

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic import ValidationError

from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.wire.channel import Destination
from fedgant.common.wire.failures import is_outage
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub


def to_message(status: RunStatus) -> pb.RunStatus:
    return pb.RunStatus(**status.model_dump(mode="json"))


def from_message(message: pb.RunStatus) -> RunStatus:
    return RunStatus.model_validate(fields_of(message))


def fields_of(message: Message) -> dict[str, object]:
    return json_format.MessageToDict(message, preserving_proto_field_name=True)


def change_between(before: RunStatus, after: RunStatus) -> RunStatus | None:
    """`after`, less the clients and rounds that `before` has too. None if it has lost a round."""
    if len(after.rounds) < len(before.rounds):
        return None
    # Only the last round can change.
    kept = max(len(before.rounds) - 1, 0)
    last = slice(kept, kept + 1)
    if (before.rounds[last], before.round_sites[last]) == (
        after.rounds[last],
        after.round_sites[last],
    ):
        kept += 1
    known = {client.name: client for client in before.clients}
    return after.model_copy(
        update={
            "clients": tuple(c for c in after.clients if c != known.get(c.name)),
            "rounds": after.rounds[kept:],
            "round_sites": after.round_sites[kept:],
        }
    )


_ANSWER_SECONDS = 10.0


def read_status(message: pb.RunStatus) -> RunStatus:
    try:
        status = from_message(message)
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


def ask(target: str) -> Generator[RunStatus, None, None]:
    coordinator = Destination.parse(target)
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
        if error.code() == grpc.StatusCode.UNAUTHENTICATED and not is_outage(error):
            raise InputError(error.details()) from None
        if answered:
            raise FedgantError(f"The coordinator at {address} has gone away.") from None
        advice = coordinator.explain_unreachable(error)
        advice += " For a run that has ended, give its folder."
        raise coordinator.mismatch(error) or FedgantError(advice) from None
