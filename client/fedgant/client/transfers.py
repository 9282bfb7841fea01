"""Sending and fetching files. One that is cut resumes from the last byte that arrived."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
from zlib_ng import zlib_ng

from fedgant.client.retries import Retrier
from fedgant.client.sent_log import Masked
from fedgant.client.state_folder import Outgoing
from fedgant.client.validation import InvalidResponseError
from fedgant.common import logs
from fedgant.common.files import file_sha256, open_to_overwrite, sha256
from fedgant.common.wire import chunks
from fedgant.common.wire.resume_note import ResumeNote
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)


class Transfers:
    """A client's uploads and downloads, each retried through outages.

    A cut loses the chunk that was on its way, so chunks are small while the link is unsteady.
    """

    def __init__(
        self,
        channel: grpc.Channel,
        retrier: Retrier,
        get_uploads: Callable[[], pb.GetUploadsResponse],
    ) -> None:
        self._channel = channel
        self._retrier = retrier
        self._get_uploads = get_uploads
        self._chunk_bytes = chunks.CHUNK_BYTES
        self._begun: set[str] = set()
        """The hashes of the files of which the coordinator may have a part."""

    def note_seat(self, seat: pb.JoinResponse) -> None:
        self._chunk_bytes = chunks.within_bounds(seat.chunk_bytes)
        self._begun = {upload.sha256 for upload in seat.uploads}

    def upload(self, header: Any, content: bytes | Outgoing, is_masked: bool = False) -> pb.Verdict:
        """Makes the call that `header` belongs to. It fills in the header's size and start."""
        source: bytes | Path
        if isinstance(content, bytes):
            source, digest, size = content, sha256(content), len(content)
        else:
            source, digest, size = content.diff, content.sha256, content.diff.stat().st_size
        header.size, header.start.sha256 = size, digest
        call, attempts = chunks.upload_call(self._channel, header), itertools.count()

        def attempt() -> pb.Verdict:
            is_retry = next(attempts) > 0
            if is_retry and size > chunks.SMALL_CHUNK_BYTES:
                self._begun.add(digest)
            offset = self._arrived(digest, size) if digest in self._begun else 0
            if is_retry and isinstance(content, Outgoing):
                # It may have lain on the disk all through an outage.
                content.check()
            self._note_start("an upload", offset, size, header.start.offset)
            header.start.offset = offset
            is_unsteady = self._retrier.is_unsteady
            chunk_bytes = chunks.SMALL_CHUNK_BYTES if is_unsteady else self._chunk_bytes
            requests = chunks.push_requests(header, source, chunk_bytes)
            verdict: pb.Verdict = call(Masked(requests) if is_masked else requests).verdict
            return verdict

        return self._retrier.call(attempt)

    def _note_start(self, transfer: str, offset: int, size: int, before: int) -> None:
        """`before` is where the attempt before this one started."""
        if offset > before:
            self._retrier.note_progress()
        if 0 < offset < size:
            _logger.info(f"Resuming {transfer} at byte {offset:,} of {size:,}.")

    def _arrived(self, digest: str, size: int) -> int:
        """How many bytes of a file the coordinator has."""
        try:
            uploads = self._get_uploads().uploads
        except grpc.RpcError as error:
            # A coordinator of an earlier release keeps none.
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:
                raise
            return 0
        return next(
            (one.offset for one in uploads if one.sha256 == digest and one.offset <= size), 0
        )

    def download(
        self,
        pull: Callable[[Any], Iterator[Any]],
        request: pb.PullModelRequest | pb.PullReportRequest,
        limit: int,
        target: Path,
        known: str = "",
        needs_hash: bool = True,
    ) -> str:
        """Checks the file against the `known` hash or, with none, the one that comes with it.

        It returns that hash. Unless it `needs_hash`, a CRC-32 will do if the file is not resumed.
        """
        note, is_model = ResumeNote(target), isinstance(request, pb.PullModelRequest)
        subject, start = "model" if is_model else "report", 0

        def attempt() -> str:
            nonlocal start
            request.held.CopyFrom(note.read())
            request.small_chunks = self._retrier.is_unsteady
            first, parts = _with_first(pull(request))
            if first.offset > request.held.offset:
                raise InvalidResponseError(
                    subject, "it starts beyond the part that this client has"
                )
            if not first.offset:
                note.drop()
            self._note_start("a download", first.offset, first.size, start)
            start = first.offset
            # A coordinator of an earlier release gives no hash of the report.
            expected = known or first.sha256 or getattr(request, "model", "")
            by_crc32 = not (needs_hash or first.offset) and first.HasField("file_crc32")
            digest, crc32 = hashlib.sha256(), 0
            with open_to_overwrite(target) as file:
                file.seek(first.offset)
                for part in parts:
                    data = chunks.verified(part.chunk)
                    if file.tell() + len(data) > limit:
                        raise _too_large(subject, limit)
                    file.write(data)
                    if by_crc32:
                        crc32 = zlib_ng.crc32_combine(crc32, part.chunk.crc32, len(data))
                    elif not first.offset:
                        digest.update(data)
                    # A file that comes in one chunk has no part to keep.
                    if 0 < len(data) < first.size:
                        file.flush()
                        note.write(first.sha256, file.tell())
                file.truncate()
            if by_crc32:
                is_whole = crc32 == first.file_crc32
            else:
                found = file_sha256(target) if first.offset else digest.hexdigest()
                is_whole = found == (expected or found)
            if not is_whole:
                note.drop()
                raise chunks.DamagedTransferError("does not match its hash")
            return expected

        return self._retrier.call(attempt)


def _with_first(parts: Iterator[Any]) -> tuple[Any, Iterator[Any]]:
    """What a download's first response says of the file, and all its responses."""
    first = next(parts, pb.PullModelResponse())
    said = pb.PullModelResponse() if isinstance(first, chunks.Part) else first
    return said, itertools.chain([first], parts)


def _too_large(subject: str, limit: int) -> InvalidResponseError:
    hint = "; if the run has its own model, check --model" if subject == "model" else ""
    return InvalidResponseError(subject, f"it is larger than the {limit:,} bytes expected{hint}")
