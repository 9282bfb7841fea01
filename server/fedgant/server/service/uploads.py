"""Receiving a client's file, and keeping the part that has arrived when its upload is cut."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from fedgant.common.wire.chunks import Chunk, DamagedTransferError, verified
from fedgant.common.wire.resume_note import ResumeNote
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.log import RunLog
from fedgant.server.logic.events import Event
from fedgant.server.logic.refusal import RefusalError
from fedgant.server.logic.state import State
from fedgant.server.logic.tasks import Task, task_for
from fedgant.server.storage.blobs import Incoming

Result = TypeVar("Result")


@dataclass(frozen=True)
class Upload:
    """A file that a client is sending: its stated size, and its pieces as they arrive."""

    size: int
    pieces: AsyncIterable[pb.Chunk | Chunk]
    sha256: str
    """Of the whole file. A client of an earlier release gives none, and cannot resume."""
    offset: int
    """Where in the file the pieces start."""


class CutUploadError(DamagedTransferError):
    """A resumable upload has ended early. That is no fault of the client's."""


class Uploads:
    """Receives uploads into files.

    A client has one file of each kind, so abandoned uploads cannot fill the disk. What has arrived
    is kept for as long as the client has the same task.
    """

    def __init__(self, ledger: Ledger, log: RunLog) -> None:
        self._ledger, self._log = ledger, log
        self._blobs = ledger.folder.blobs
        self._cutoffs: dict[tuple[str, str], asyncio.Timeout] = {}
        self._in_use = defaultdict[tuple[str, str], asyncio.Lock](asyncio.Lock)
        self._unfinished: dict[str, dict[str, Task]] = {}
        """For each client that has such files, their kinds, with the task that each is for."""
        if ledger.state.scores:
            self._blobs.drop_uploads()
        for name, kind in self._blobs.find_uploads(ledger.state.clients):
            self._unfinished.setdefault(name, {})[kind] = task_for(ledger.state, name)
            if not self._note(name, kind).read().offset:
                self._drop(name, kind)
        ledger.observers.append(self._drop_stale)

    def unfinished(self, name: str) -> list[pb.Position]:
        found = (self._note(name, kind).read() for kind in self._unfinished.get(name, ()))
        return [position for position in found if position.offset]

    async def take(
        self,
        name: str,
        kind: str,
        upload: Upload,
        judge: Callable[[Incoming], Awaitable[Result]],
        reuse: bool = False,
    ) -> Result:
        """Gives the whole file to `judge`, which must sync and keep it, or it is deleted.

        Once the last byte is here, a cut does not stop the judging. `reuse` is as for `Blobs`.
        """

        async def check_and_judge() -> Result:
            if upload.offset:
                await asyncio.to_thread(file.hash_again)
            if upload.sha256 not in ("", file.digest):
                note.drop()
                raise DamagedTransferError("does not match its hash")
            return await judge(file)

        note = self._note(name, kind)
        async with AsyncExitStack() as stack:
            async with self._overtaking(name, kind, upload):
                await stack.enter_async_context(self._in_use[name, kind])
                file = stack.enter_context(self._opened(name, kind, upload, reuse))
                await self._write(name, upload, file, note)
            return await _uninterrupted(check_and_judge())

    def drop_kind(self, kind: str) -> None:
        """Deletes every client's unfinished file of a kind, unless it is arriving now."""
        for name in [name for name, kinds in self._unfinished.items() if kind in kinds]:
            if not self._in_use[name, kind].locked():
                self._drop(name, kind)

    @asynccontextmanager
    async def _overtaking(self, name: str, kind: str, upload: Upload) -> AsyncIterator[None]:
        """Ends the client's earlier upload, whose connection may have died without a word."""
        key, cutoff = (name, kind), asyncio.timeout(None)
        if (earlier := self._cutoffs.get(key)) and not earlier.expired():
            earlier.reschedule(0)
        try:
            async with cutoff:
                self._cutoffs[key] = cutoff
                yield
        except TimeoutError:
            raise _cut(upload, "was overtaken by a newer upload") from None
        finally:
            if self._cutoffs.get(key) is cutoff:
                del self._cutoffs[key]

    @contextmanager
    def _opened(self, name: str, kind: str, upload: Upload, reuse: bool) -> Iterator[Incoming]:
        note, task = self._note(name, kind), task_for(self._ledger.state, name)
        if upload.offset:
            held = note.read()
            if held.sha256 != upload.sha256 or upload.offset > min(held.offset, upload.size):
                raise CutUploadError("does not start within the part that has arrived")
            self._log.write(
                name, f"Resuming an upload at byte {upload.offset:,} of {upload.size:,}"
            )
        else:
            note.drop()
        self._unfinished.setdefault(name, {})[kind] = task
        may_resume = False
        try:
            with self._blobs.incoming(reuse, self._blobs.upload_path(name, kind)) as file:
                file.resume_at(upload.offset)
                yield file
        except (asyncio.CancelledError, DamagedTransferError, RefusalError):
            # A refusal in mid-call is for an invite, which may yet be renewed or replaced.
            may_resume = bool(note.read().offset) and task == task_for(self._ledger.state, name)
            raise
        finally:
            if not may_resume:
                self._drop(name, kind)

    async def _write(self, name: str, upload: Upload, file: Incoming, note: ResumeNote) -> None:
        def take(chunk: pb.Chunk | Chunk) -> None:
            data = verified(chunk)
            if file.size + len(data) > upload.size:
                raise DamagedTransferError(f"was longer than its stated {upload.size:,} bytes")
            file.write(data, chunk.crc32)
            # A file that comes in one chunk has no part to keep.
            if upload.sha256 and len(data) < upload.size:
                file.flush()
                note.write(upload.sha256, file.size)

        async for chunk in upload.pieces:
            # Hashing is most of an upload's cost, and threads share it among the cores.
            await _uninterrupted(asyncio.to_thread(take, chunk))
            self._ledger.transfers.note(
                self._ledger.state, name, "uploading", file.size, upload.size
            )
        if file.size < upload.size:
            raise _cut(upload, f"was truncated, at {file.size:,} of {upload.size:,} bytes")

    def _drop_stale(self, event: Event, before: State, after: State) -> None:
        # An event that names a client changes the task of no other.
        names = [name] if (name := getattr(event, "name", None)) else list(self._unfinished)
        for name in names:
            for kind, task in list(self._unfinished.get(name, {}).items()):
                if not self._in_use[name, kind].locked() and task != task_for(after, name):
                    with suppress(OSError):
                        self._drop(name, kind)

    def _drop(self, name: str, kind: str) -> None:
        del self._unfinished[name][kind]
        if not self._unfinished[name]:
            del self._unfinished[name]
        self._note(name, kind).drop()
        self._blobs.upload_path(name, kind).unlink(missing_ok=True)

    def _note(self, name: str, kind: str) -> ResumeNote:
        return ResumeNote(self._blobs.upload_path(name, kind))


def _cut(upload: Upload, clause: str) -> DamagedTransferError:
    return CutUploadError(clause) if upload.sha256 else DamagedTransferError(clause)


async def _uninterrupted(work: Awaitable[Result]) -> Result:
    """Holds a cancellation back until the work has ended.

    A thread cannot be cancelled, and must not touch a file that the next upload has taken over.
    """
    task = asyncio.ensure_future(work)
    # After a cancellation nobody wants its error, which the next upload will meet again.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        return await asyncio.shield(task)
    finally:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
