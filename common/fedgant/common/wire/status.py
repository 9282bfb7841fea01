"""A run's status as a message, whole or as a change."""

import math

from google.protobuf import json_format
from google.protobuf.message import Message
from pydantic import ValidationError

from fedgant.common.documents.status import RoundSites, RunStatus
from fedgant.common.errors import FedgantError
from fedgant.common.names import natural_order
from fedgant.proto import coordinator_pb2 as pb

_UNREADABLE = "The coordinator sent a status that this fedgant cannot read. Install its version."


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
    was, is_now = (
        (s.rounds[kept : kept + 1], s.round_sites[kept : kept + 1]) for s in (before, after)
    )
    kept += bool(before.rounds) and was == is_now
    known = {client.name: client for client in before.clients}
    return after.model_copy(
        update={
            "clients": tuple(c for c in after.clients if c != known.get(c.name)),
            "rounds": after.rounds[kept:],
            "round_sites": after.round_sites[kept:],
        }
    )


def read_status(message: pb.RunStatus, only_round: int | None = None) -> RunStatus:
    status = _read(message)
    if not status.round_sites:
        # An earlier release sends none, and nor does a stream that all members share.
        counts = (
            RoundSites(round=round_.round, picked=len(round_.picked), reported=len(round_.reported))
            for round_ in status.rounds
        )
        status = status.model_copy(update={"round_sites": tuple(counts)})
    return _coherent(status, only_round or 1)


def read_change(before: RunStatus, message: pb.RunStatus) -> RunStatus:
    """Undoes `change_between`."""
    change = _read(message)
    kept = change.rounds[0].round - 1 if change.rounds else len(before.rounds)
    clients = {client.name: client for client in (*before.clients, *change.clients)}
    names = sorted(clients, key=natural_order) if len(clients) > len(before.clients) else clients
    whole = {
        "clients": tuple(clients[name] for name in names),
        "rounds": before.rounds[:kept] + change.rounds,
        "round_sites": before.round_sites[:kept] + change.round_sites,
    }
    return _coherent(change.model_copy(update=whole), 1)


def _read(message: pb.RunStatus) -> RunStatus:
    try:
        status = from_message(message)
    except ValidationError:
        raise FedgantError(_UNREADABLE) from None
    seconds = [status.seconds_left, *(round_.duration for round_ in status.rounds)]
    seconds += [status.progress.seconds_left] if status.progress else []
    if not all(math.isfinite(figure or 0) for figure in seconds):
        raise FedgantError(_UNREADABLE)
    return status


def _coherent(status: RunStatus, first_round: int) -> RunStatus:
    numbers = [*range(first_round, first_round + len(status.rounds))]
    if not (
        [round_.round for round_ in status.rounds] == numbers
        and [sites.round for sites in status.round_sites] == numbers
        and (status.rounds or (status.phase != "done" and first_round == 1))
        and {entry.name for entry in status.contributions} <= {c.name for c in status.clients}
    ):
        raise FedgantError(_UNREADABLE)
    return status
