"""The global model as clients pull it, exact or compressed."""

import asyncio
import io
from collections.abc import AsyncIterator, Set
from pathlib import Path
from typing import BinaryIO

from safetensors.torch import load_file

from fedgant.common import chunks
from fedgant.common.compression import compress
from fedgant.common.receipt import sha256
from fedgant.common.tensor_stream import stream
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.ledger import Ledger
from fedgant.server.logic.refusal import Ground, RefusalError


class Downloads:
    def __init__(self, ledger: Ledger, parameters: Set[str]) -> None:
        self._ledger = ledger
        self._parameters = parameters
        self._level = ledger.state.settings.compression.model
        self._compressing = asyncio.Lock()
        self._compressed: dict[str, tuple[bytes, str]] = {}
        """The latest model's content and hash. It can be made again, so it is not stored."""

    async def model(self, model: str, compressed: bool) -> AsyncIterator[bytes]:
        """Serialised responses."""
        file, digest = await self._open(model, compressed and self._level != "none")
        # Joined end to end, two messages are read as one.
        sent, rest = 0, pb.PullModelResponse(sha256=digest).SerializeToString()
        with file:
            for response in chunks.serialised(file, pb.PullModelResponse.CHUNK_FIELD_NUMBER):
                if self._ledger.state.open_round:
                    self._ledger.bytes_down += file.tell() - sent
                yield response if sent else response + rest
                sent = file.tell()

    async def _open(self, model: str, compressed: bool) -> tuple[BinaryIO, str]:
        if not compressed:
            return self._current(model).open("rb"), model
        async with self._compressing:
            path = self._current(model)
            if model not in self._compressed:
                # Mapped here, since the round may close, and the file go, before a thread starts.
                pieces = stream(compress(load_file(path), self._parameters, self._level))
                content = await asyncio.to_thread(b"".join, pieces)
                self._compressed = {model: (content, await asyncio.to_thread(sha256, content))}
            content, digest = self._compressed[model]
        return io.BytesIO(content), digest

    def _current(self, model: str) -> Path:
        if model != self._ledger.state.model:
            raise RefusalError(Ground.NOT_HELD, "That is not the current global model.")
        return self._ledger.folder.blobs.path(model)
