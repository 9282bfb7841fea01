"""A run's status as it crosses the network."""

from google.protobuf import json_format

from fedgant.common.status import RunStatus
from fedgant.proto import coordinator_pb2 as pb


def to_message(status: RunStatus) -> pb.RunStatus:
    return pb.RunStatus(**status.model_dump(mode="json"))


def from_message(message: pb.RunStatus) -> RunStatus:
    fields = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return RunStatus.model_validate(fields)
