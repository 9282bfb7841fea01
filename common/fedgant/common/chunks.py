"""Files cross the network in checksummed chunks, well under gRPC's 4 MiB message limit."""

import zlib
from collections.abc import Iterator
from typing import BinaryIO

from fedgant.common.errors import FedgantError
from fedgant.proto.coordinator_pb2 import Chunk

CHUNK_BYTES = 1 << 20


class DamagedTransferError(FedgantError):
    """What arrived is not what was sent. Sending it again may help."""

    def __init__(self, clause: str) -> None:
        super().__init__(f"The transfer {clause}.")
        self.clause = clause


def split(file: BinaryIO) -> Iterator[Chunk]:
    while data := file.read(CHUNK_BYTES):
        yield Chunk(data=data, crc32=zlib.crc32(data))


def verified(chunk: Chunk) -> bytes:
    data = chunk.data
    if zlib.crc32(data) != chunk.crc32:
        raise DamagedTransferError("had a chunk that does not match its checksum")
    return data
