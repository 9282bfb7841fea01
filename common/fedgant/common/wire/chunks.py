"""Files cross the network in checksummed chunks, well under gRPC's 4 MiB message limit.

Protobuf takes ten times as long to serialise a chunk as it takes to frame one by hand, and copies
it twice to read it. So the messages that carry models and diffs are framed and opened here, and no
other module knows how.
"""

import io
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NewType, TypeVar

import grpc
from google.protobuf.message import Message
from zlib_ng import zlib_ng

from fedgant.common.errors import FedgantError
from fedgant.proto import coordinator_pb2 as pb

CHUNK_BYTES = 1 << 19
SMALL_CHUNK_BYTES = 1 << 16
"""For a link that has lately been cut, since a chunk that has half arrived is lost."""
_LARGE_CHUNK_BYTES = 1 << 21
_CHUNKS_IN_FLIGHT_BYTES = 32 << 20

_UPLOAD_FIELD = pb.PushDiffRequest.CHUNK_FIELD_NUMBER
"""The requests of every upload have their chunk in this field."""
_DOWNLOAD_FIELD = pb.PullModelResponse.CHUNK_FIELD_NUMBER
"""The same for the responses of every download."""
_TWO_OPENINGS = re.compile(rb"(.[\x80-\xff]{0,3}[^\x80-\xff]){2}", re.DOTALL)
_CRC_BYTES = 4

Framed = NewType("Framed", bytes)
"""A message that is serialised already."""
Parsed = TypeVar("Parsed")


class Chunk(NamedTuple):
    """A `pb.Chunk` whose data is still in the message that it came in."""

    data: memoryview
    crc32: int


class Part(NamedTuple):
    """Stands for a message that has a chunk and nothing else."""

    chunk: Chunk


class DamagedTransferError(FedgantError):
    """What arrived is not what was sent. Sending it again may help."""

    def __init__(self, clause: str) -> None:
        super().__init__(f"The transfer {clause}.")
        self.clause = clause


def chunk_bytes(clients: int) -> int:
    """The size of a run's chunks. Large ones cost less time, but each client may have one open."""
    return within_bounds(_CHUNKS_IN_FLIGHT_BYTES // clients // CHUNK_BYTES * CHUNK_BYTES)


def within_bounds(size: int) -> int:
    return min(max(size, CHUNK_BYTES), _LARGE_CHUNK_BYTES)


def verified(chunk: pb.Chunk | Chunk) -> bytes | memoryview:
    data = chunk.data
    if zlib_ng.crc32(data) != chunk.crc32:
        raise DamagedTransferError("had a chunk that does not match its checksum")
    return data


def serialise(message: Message | Framed) -> bytes:
    """Serialises a message for gRPC. One that is framed already passes through."""
    return message if isinstance(message, bytes) else message.SerializeToString()


def model_responses(
    file: BinaryIO, sha256: str, size: int = CHUNK_BYTES, crc32: int | None = None
) -> Iterator[Framed]:
    """The responses to PullModel, of which the first also has the file's hash and CRC-32."""
    return responses(pb.PullModelResponse(sha256=sha256, file_crc32=crc32), file, size)


def responses(
    first: pb.PullModelResponse | pb.PullReportResponse, file: BinaryIO, size: int
) -> Iterator[Framed]:
    """A download from where the file stands. `first` has what is said of the whole file."""
    first.offset, first.size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(first.offset)
    messages = _framed(file, _DOWNLOAD_FIELD, size)
    if first.size:
        # Joined end to end, two messages are read as one.
        yield Framed(next(messages, b"") + first.SerializeToString())
    yield from map(Framed, messages)


def push_requests(header: Any, content: Path | bytes, size: int = CHUNK_BYTES) -> Iterator[Framed]:
    """The requests of an upload, from its header's `start`, for the call of `upload_call`."""
    request = getattr(pb, header.DESCRIPTOR.containing_type.name)
    yield Framed(request(header=header).SerializeToString())
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        file.seek(header.start.offset)
        yield from map(Framed, _framed(file, _UPLOAD_FIELD, size))


def upload_call(channel: grpc.Channel, header: Any) -> Callable[[Iterator[Framed]], Any]:
    """The call that a header belongs to, for framed requests, which the stub does not take."""
    method = header.DESCRIPTOR.containing_type.name.removesuffix("Request")
    parse = getattr(pb, f"{method}Response").FromString
    return channel.stream_unary(f"/fedgant.v1.Coordinator/{method}", serialise, parse)


def pull_model_call(
    channel: grpc.Channel,
) -> Callable[[pb.PullModelRequest], Iterator[pb.PullModelResponse | Part]]:
    """PullModel, with its chunks left in their messages."""

    def parse(message: bytes) -> pb.PullModelResponse | Part:
        return _opened(message, _DOWNLOAD_FIELD) or pb.PullModelResponse.FromString(message)

    return channel.unary_stream("/fedgant.v1.Coordinator/PullModel", serialise, parse)


def parse_upload(message: bytes, parse: Callable[[bytes], Parsed]) -> Parsed | Part:
    """Reads a request that follows an upload's header. `parse` is protobuf's, for its type."""
    return _opened(message, _UPLOAD_FIELD) or parse(message)


def _framed(file: BinaryIO, field: int, size: int) -> Iterator[bytes]:
    """Yields a file as serialised messages, each with one chunk in this field."""
    while data := file.read(size):
        before, after = _frame(field, len(data), zlib_ng.crc32(data))
        yield b"".join([before, data, after])


def _opened(message: bytes, field: int) -> Part | None:
    """Undoes `_framed`. Any other way to write a message gives None, and is left to protobuf."""
    if not (openings := _TWO_OPENINGS.match(message)):
        return None
    data = memoryview(message)[openings.end() : -_CRC_BYTES - 1]
    crc32 = int.from_bytes(message[-_CRC_BYTES:], "little")
    around = openings[0], message[openings.end() + len(data) :]
    return Part(Chunk(data, crc32)) if data and around == _frame(field, len(data), crc32) else None


def _frame(field: int, length: int, crc32: int) -> tuple[bytes, bytes]:
    """What a message has before a chunk's data, and after it."""
    before = _opening(pb.Chunk.DATA_FIELD_NUMBER, length)
    after = pb.Chunk(crc32=crc32).SerializeToString()
    return _opening(field, len(before) + length + len(after)) + before, after


def _opening(field: int, length: int) -> bytes:
    """What precedes a field's bytes on the wire: its key, and its length in groups of 7 bits."""
    groups = [length >> shift & 127 for shift in range(0, length.bit_length(), 7)]
    return bytes([field << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])
