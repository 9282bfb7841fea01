"""Every method of the service, from its descriptor, so that a test cannot forget a new one."""

import grpc
from google.protobuf.message_factory import GetMessageClass

from fedgant.proto import coordinator_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["Coordinator"].methods_by_name


def ticket_holder(request):
    """The part of a request that has a ticket, if any does."""
    part = request.header if "header" in request.DESCRIPTOR.fields_by_name else request
    return part if "ticket" in part.DESCRIPTOR.fields_by_name else None


def request_for(method, **fields):
    request = GetMessageClass(METHODS[method].input_type)()
    if (part := ticket_holder(request)) is not None:
        for name in fields.keys() & part.DESCRIPTOR.fields_by_name.keys():
            setattr(part, name, fields[name])
    return request


def outcome_of(channel, method, messages, metadata=None):
    """The status code of a call with these messages, which may be any bytes."""
    path = method if method.startswith("/") else f"/fedgant.v1.Coordinator/{method}"
    raw = [m if isinstance(m, bytes) else m.SerializeToString() for m in messages]
    call = channel.stream_stream(path)(iter(raw), timeout=30, metadata=metadata)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return error.code()
    call.cancel()
    return grpc.StatusCode.OK
