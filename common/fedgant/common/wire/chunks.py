"""Files cross the network in checksummed chunks, well under gRPC's 4 MiB message limit.

Protobuf takes ten times as long to serialise a chunk as it takes to frame one by hand. So the
messages that carry models and diffs are framed here, and no other module knows how.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NewType

import grpc
from google.protobuf.message import Message
from zlib_ng import zlib_ng

from fedgant.common.errors import FedgantError
from fedgant.proto import coordinator_pb2 as pb

CHUNK_BYTES = 1 << 19

Framed = NewType("Framed", bytes)
"""A message that is serialised already."""


class DamagedTransferError(FedgantError):
    """What arrived is not what was sent. Sending it again may help."""

    def __init__(self, clause: str) -> None:
        super().__init__(f"The transfer {clause}.")
        self.clause = clause


def split(file: BinaryIO) -> Iterator[pb.Chunk]:
    while data := file.read(CHUNK_BYTES):
        yield pb.Chunk(data=data, crc32=zlib_ng.crc32(data))


def verified(chunk: pb.Chunk) -> bytes:
    data = chunk.data
    if zlib_ng.crc32(data) != chunk.crc32:
        raise DamagedTransferError("had a chunk that does not match its checksum")
    return data


def serialise(message: Message | Framed) -> bytes:
    """Serialises a message for gRPC. One that is framed already passes through."""
    return message if isinstance(message, bytes) else message.SerializeToString()


def model_responses(file: BinaryIO, sha256: str) -> Iterator[Framed]:
    """The responses to PullModel, of which the first also has the file's hash."""
    # Joined end to end, two messages are read as one.
    rest = pb.PullModelResponse(sha256=sha256).SerializeToString()
    for index, message in enumerate(_framed(file, pb.PullModelResponse.CHUNK_FIELD_NUMBER)):
        yield Framed(message if index else message + rest)


def push_requests(header: pb.PushDiffRequest.Header, diff: Path) -> Iterator[Framed]:
    """The requests of PushDiff, for the call that `push_diff_call` gives."""
    yield Framed(pb.PushDiffRequest(header=header).SerializeToString())
    with diff.open("rb") as file:
        yield from map(Framed, _framed(file, pb.PushDiffRequest.CHUNK_FIELD_NUMBER))


def push_diff_call(channel: grpc.Channel) -> Callable[[Iterator[Framed]], pb.PushDiffResponse]:
    """PushDiff for framed requests, which the generated stub does not take."""
    method = "/fedgant.v1.Coordinator/PushDiff"
    return channel.stream_unary(method, serialise, pb.PushDiffResponse.FromString)


def _framed(file: BinaryIO, field: int) -> Iterator[bytes]:
    """Yields a file as serialised messages, each with one chunk in this field."""
    while data := file.read(CHUNK_BYTES):
        before = _opening(pb.Chunk.DATA_FIELD_NUMBER, len(data))
        after = pb.Chunk(crc32=zlib_ng.crc32(data)).SerializeToString()
        yield b"".join([_opening(field, len(before) + len(data) + len(after)), before, data, after])


def _opening(field: int, length: int) -> bytes:
    """What precedes a field's bytes on the wire: its key, and its length in groups of 7 bits."""
    groups = [length >> shift & 127 for shift in range(0, length.bit_length(), 7)]
    return bytes([field << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])
