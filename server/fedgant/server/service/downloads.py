"""What clients pull: a model, whole and exact or made smaller, a bundle, and the report."""

import asyncio
import hashlib
import io
import tempfile
from collections.abc import AsyncIterator, Sequence, Set
from pathlib import Path
from typing import BinaryIO

from safetensors.torch import load_file

from fedgant.common.config.settings import Compression
from fedgant.common.errors import FedgantError
from fedgant.common.files import file_sha256, sha256
from fedgant.common.tensors.bundles import bundled, model_in, names_in
from fedgant.common.tensors.compression import compress
from fedgant.common.tensors.state_dicts import overlaid, stream, without
from fedgant.common.wire import chunks
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.aggregation.publishing import changes_since
from fedgant.server.aggregation.scaffold import Corrections
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.state import State
from fedgant.server.logic.tasks import task_for


class Downloads:
    """Streams the global model to clients, compressed or without its frozen tensors if they ask."""

    def __init__(
        self, ledger: Ledger, parameters: Set[str], frozen: Set[str], corrections: Corrections
    ) -> None:
        self._corrections = corrections
        self._ledger = ledger
        self._parameters = parameters
        self.frozen = frozen
        self.chunk_bytes = chunks.chunk_bytes(ledger.state.settings.federation.clients)
        self._level = ledger.state.settings.compression.model
        self._preparing = asyncio.Lock()
        self._smaller: dict[tuple[str, Compression, bool], tuple[bytes, str]] = {}
        """The latest model's contents and hashes. They can be made again, so are not stored."""
        self._pulls: dict[str, set[str]] = {}
        """For the latest model, the tickets that have pulled it whole."""

    async def model(self, request: pb.PullModelRequest, name: str) -> AsyncIterator[chunks.Framed]:
        level = self._level if request.compressed else "none"
        is_partial = request.without_frozen and bool(self.frozen)
        bundle = self._ledger.state.open_bundle
        if request.correction:
            file, digest = await self._open_correction(request.correction, name)
        elif request.changes_since:
            file, digest = await self._open_changes(request.model, request.changes_since)
        elif bundle and bundle.file == request.model:
            # Bundles of untrained models have the same file, so its own may have closed.
            if not (slots := bundle.slots_of(name)):
                raise RefusalError(RefusalKind.NOT_HELD, "That bundle is not open to this client.")
            file, digest = await self._open_bundle(bundle.file, slots, level)
        else:
            file, digest = await self._open(request, level, is_partial)
        crc32 = self._ledger.folder.blobs.known_crc32(digest)
        with file:
            sent, size = _skip_held(file, digest, request.held)
            for response in chunks.model_responses(file, digest, self._size_for(request), crc32):
                self._ledger.count_download(file.tell() - sent)
                self._note_progress(name, sent := file.tell(), size)
                yield response

    async def report(
        self, request: pb.PullReportRequest, name: str
    ) -> AsyncIterator[chunks.Framed]:
        path, scores = self._ledger.folder.report, self._ledger.state.scores
        digest = await asyncio.to_thread(file_sha256, path)
        # A client knows only the hash that comes with it, and would believe a damaged payout.
        if scores and scores.report_sha256 and scores.report_sha256 != digest:
            raise FedgantError(
                f"{path} has changed since it was written. Restore it from a backup, and run the "
                "command again."
            )
        with path.open("rb") as file:
            _, size = _skip_held(file, digest, request.held)
            first = pb.PullReportResponse(sha256=digest)
            for response in chunks.responses(first, file, self._size_for(request)):
                self._note_progress(name, file.tell(), size)
                yield response

    def _note_progress(self, name: str, sent: int, size: int) -> None:
        self._ledger.transfers.note(self._ledger.state, name, "downloading", sent, size)

    def _size_for(self, request: pb.PullModelRequest | pb.PullReportRequest) -> int:
        return chunks.SMALL_CHUNK_BYTES if request.small_chunks else self.chunk_bytes

    async def _open(
        self, request: pb.PullModelRequest, level: Compression, is_partial: bool
    ) -> tuple[BinaryIO, str]:
        model, ticket = request.model, request.ticket
        async with self._preparing:
            path = self._current(model)
            if level == "none" and not is_partial:
                # Each client checks the whole file itself, and comes back if that is damaged.
                pulls = self._pulls.get(model, set())
                is_back = ticket in pulls and request.held.sha256 != model
                if not pulls or is_back or not path.exists():
                    await self._check(model)
                pulls.add(ticket)
                self._pulls = {model: pulls}
                return path.open("rb"), model
            if (form := (model, level, is_partial)) not in self._smaller:
                published = self._published(model) if level == "sparse" else None
                await self._check(model, published)
                # Mapped here, since the round may close, and the file go, before a thread starts.
                tensors = without(load_file(path), self.frozen if is_partial else set())
                tensors = compress(tensors, self._parameters, level)
                if published:
                    tensors = overlaid(
                        tensors, load_file(self._ledger.folder.blobs.path(published))
                    )
                pieces = stream(tensors)
                content = await asyncio.to_thread(b"".join, pieces)
                self._smaller = {k: kept for k, kept in self._smaller.items() if k[0] == model}
                self._smaller[form] = content, await asyncio.to_thread(sha256, content)
            content, digest = self._smaller[form]
        return io.BytesIO(content), digest

    async def _open_changes(self, model: str, held: str) -> tuple[BinaryIO, str]:
        def encode(state: State) -> bytes:
            return b"".join(stream(changes_since(self._ledger.folder.blobs, state, held)))

        content = b"".join(stream({}))
        if self._published(model):
            content = await asyncio.to_thread(encode, self._ledger.state)
        return io.BytesIO(content), sha256(content)

    def _published(self, model: str) -> str | None:
        """The stored form in which clients train from this model, if it has one."""
        self._current(model)
        return self._ledger.state.published if model == self._ledger.state.model else None

    async def _open_bundle(
        self, bundle: str, slots: Sequence[int], level: Compression
    ) -> tuple[BinaryIO, str]:
        """Only the models that this client is to train or test."""
        async with self._preparing:
            await self._check(bundle)
            tensors = load_file(self._current(bundle))
            models = bundled({slot: model_in(tensors, slot) for slot in slots})
            pieces = stream(compress(models, names_in(slots, self._parameters), level))
            content = await asyncio.to_thread(b"".join, pieces)
            return io.BytesIO(content), await asyncio.to_thread(sha256, content)

    async def _open_correction(self, number: int, name: str) -> tuple[BinaryIO, str]:
        """SCAFFOLD's. It waits in a file, since each client has its own and may be slow."""

        def check_is_due() -> None:
            task = task_for(self._ledger.state, name)
            if not task.corrected or task.round != number:
                raise RefusalError(RefusalKind.NOT_HELD, "That correction is not due.")

        def write(state: State) -> tuple[BinaryIO, str]:
            correction, digest = self._corrections.of(state, name), hashlib.sha256()
            file = tempfile.TemporaryFile(dir=self._ledger.folder.blobs.path("").parent)  # noqa: SIM115
            for piece in stream(compress(correction, self._parameters, self._level)):
                digest.update(piece)
                file.write(piece)
            file.seek(0)
            return file, digest.hexdigest()

        async with self._preparing:
            check_is_due()
            try:
                return await asyncio.to_thread(write, self._ledger.state)
            finally:
                # If the round has closed meanwhile, the files may have been written over.
                check_is_due()

    async def _check(self, model: str, published: str | None = None) -> None:
        try:
            for file in filter(None, (model, published)):
                await asyncio.to_thread(self._ledger.folder.blobs.checked, file)
        finally:
            # A model that the run has moved on from meanwhile is not missing, but deleted.
            self._current(model)

    def _current(self, model: str) -> Path:
        state = self._ledger.state
        held = {state.model, state.final_model}
        if state.retraining:
            held.add(state.charter.initial_model)
        if state.open_bundle:
            held.add(state.open_bundle.file)
        if model not in held:
            raise RefusalError(RefusalKind.NOT_HELD, "That is not the current global model.")
        return self._ledger.folder.blobs.path(model)


def _skip_held(file: BinaryIO, digest: str, held: pb.Position) -> tuple[int, int]:
    """Moves past the bytes that a client has of this very file. Gives their number and its size."""
    size = file.seek(0, io.SEEK_END)
    return file.seek(held.offset if held.sha256 == digest and held.offset <= size else 0), size
