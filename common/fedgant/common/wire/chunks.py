"""Files cross the network in checksummed chunks, well under gRPC's 4 MiB message limit."""

from collections.abc import Iterator
from typing import BinaryIO

from zlib_ng import zlib_ng

from fedgant.common.errors import FedgantError
from fedgant.proto.coordinator_pb2 import Chunk

CHUNK_BYTES = 1 << 19


class DamagedTransferError(FedgantError):
    """What arrived is not what was sent. Sending it again may help."""

    def __init__(self, clause: str) -> None:
        super().__init__(f"The transfer {clause}.")
        self.clause = clause


def split(file: BinaryIO) -> Iterator[Chunk]:
    while data := file.read(CHUNK_BYTES):
        yield Chunk(data=data, crc32=zlib_ng.crc32(data))


def serialised(file: BinaryIO, field: int) -> Iterator[bytes]:
    """Messages that hold a chunk in this field, ready to send. Protobuf takes ten times as long."""
    while data := file.read(CHUNK_BYTES):
        before = _opening(Chunk.DATA_FIELD_NUMBER, len(data))
        after = Chunk(crc32=zlib_ng.crc32(data)).SerializeToString()
        yield b"".join([_opening(field, len(before) + len(data) + len(after)), before, data, after])


def _opening(field: int, length: int) -> bytes:
    """What precedes a field's bytes on the wire: its key, and its length in groups of 7 bits."""
    groups = [length >> shift & 127 for shift in range(0, length.bit_length(), 7)]
    return bytes([field << 3 | 2, *(group | 128 for group in groups[:-1]), groups[-1]])


def verified(chunk: Chunk) -> bytes:
    data = chunk.data
    if zlib_ng.crc32(data) != chunk.crc32:
        raise DamagedTransferError("had a chunk that does not match its checksum")
    return data
