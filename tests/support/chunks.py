"""A file's chunks as plain protobuf messages, made without the product's own framing."""

import zlib

from fedgant.common.wire.chunks import CHUNK_BYTES
from fedgant.proto import coordinator_pb2 as pb


def chunks_of(content):
    pieces = (content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES))
    return [pb.Chunk(data=piece, crc32=zlib.crc32(piece)) for piece in pieces]
