"""Streaming an upload to disk, a chunk at a time."""

import asyncio
from collections.abc import AsyncIterable
from dataclasses import dataclass

from fedgant.common.wire.chunks import DamagedTransferError
from fedgant.server.storage.blobs import Incoming


@dataclass(frozen=True)
class Upload:
    size: int
    pieces: AsyncIterable[bytes]


class Uploads:
    """A client has one upload of a kind at a time, so abandoned ones cannot fill the disk."""

    def __init__(self) -> None:
        self._open: dict[tuple[str, str], asyncio.Timeout] = {}

    async def receive(self, name: str, kind: str, upload: Upload, file: Incoming) -> None:
        key, cutoff = (name, kind), asyncio.timeout(None)
        if (earlier := self._open.get(key)) and not earlier.expired():
            earlier.reschedule(0)
        try:
            async with cutoff:
                self._open[key] = cutoff
                await _write(upload, file)
        except TimeoutError:
            raise DamagedTransferError("was overtaken by a newer upload") from None
        finally:
            if self._open.get(key) is cutoff:
                del self._open[key]
        await asyncio.to_thread(file.sync)


async def _write(upload: Upload, file: Incoming) -> None:
    async for piece in upload.pieces:
        if file.size + len(piece) > upload.size:
            raise DamagedTransferError(f"was longer than its stated {upload.size:,} bytes")
        file.write(piece)
    if file.size < upload.size:
        raise DamagedTransferError(f"was truncated, at {file.size:,} of {upload.size:,} bytes")
