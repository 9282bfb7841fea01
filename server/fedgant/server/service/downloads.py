"""The global model as clients pull it, whole and exact or made smaller."""

import asyncio
import io
from collections.abc import AsyncIterator, Set
from pathlib import Path
from typing import BinaryIO

from safetensors.torch import load_file

from fedgant.common.config.settings import Compression
from fedgant.common.files import sha256
from fedgant.common.tensors.compression import compress
from fedgant.common.tensors.state_dicts import stream, without
from fedgant.common.wire import chunks
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.refusal import RefusalError, RefusalKind


class Downloads:
    """Streams the global model to clients, compressed or without its frozen tensors if they ask."""

    def __init__(self, ledger: Ledger, parameters: Set[str], frozen: Set[str]) -> None:
        self._ledger = ledger
        self._parameters = parameters
        self.frozen = frozen
        self._level = ledger.state.settings.compression.model
        self._shrinking = asyncio.Lock()
        self._smaller: dict[tuple[str, Compression, bool], tuple[bytes, str]] = {}
        """The latest model's contents and hashes. They can be made again, so are not stored."""

    async def model(self, request: pb.PullModelRequest) -> AsyncIterator[chunks.Framed]:
        level = self._level if request.compressed else "none"
        is_partial = request.without_frozen and bool(self.frozen)
        file, digest = await self._open(request.model, level, is_partial)
        sent = 0
        with file:
            for response in chunks.model_responses(file, digest):
                self._ledger.count_download(file.tell() - sent)
                sent = file.tell()
                yield response

    async def _open(self, model: str, level: Compression, is_partial: bool) -> tuple[BinaryIO, str]:
        if level == "none" and not is_partial:
            return self._current(model).open("rb"), model
        async with self._shrinking:
            path, form = self._current(model), (model, level, is_partial)
            if form not in self._smaller:
                # Mapped here, since the round may close, and the file go, before a thread starts.
                tensors = without(load_file(path), self.frozen if is_partial else set())
                pieces = stream(compress(tensors, self._parameters, level))
                content = await asyncio.to_thread(b"".join, pieces)
                self._smaller = {k: kept for k, kept in self._smaller.items() if k[0] == model}
                self._smaller[form] = content, await asyncio.to_thread(sha256, content)
            content, digest = self._smaller[form]
        return io.BytesIO(content), digest

    def _current(self, model: str) -> Path:
        if model != self._ledger.state.model:
            raise RefusalError(RefusalKind.NOT_HELD, "That is not the current global model.")
        return self._ledger.folder.blobs.path(model)
