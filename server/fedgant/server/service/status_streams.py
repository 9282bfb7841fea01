"""The status as messages, made once for all who watch it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError
from fedgant.common.wire.chunks import Framed
from fedgant.common.wire.status import to_message
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.status_feed import StatusFeed

_BYTES_PER_SECOND = 1 << 20
"""What all watchers together are sent. Each message has every round, so it grows with the run."""
_LOAD = 0.02
"""The part of its time that the coordinator spends on making their messages."""


class StatusStreams:
    """Answers the calls for the status, at a cost that grows with neither watchers nor rounds."""

    def __init__(self, feed: StatusFeed) -> None:
        self._feed = feed
        self._closed = pb.RunStatus()
        """Has only the rounds that can no longer change."""
        self._mailboxes: set[asyncio.Queue[tuple[Framed, bool]]] = set()
        self._publishing: asyncio.Task[None] | None = None

    def now(self) -> pb.RunStatus:
        return self._message(self._feed.now())

    async def watch(self) -> AsyncIterator[Framed]:
        """The responses to WatchStatus. A watcher that falls behind skips to the newest."""
        mailbox = asyncio.Queue[tuple[Framed, bool]](maxsize=1)
        mailbox.put_nowait((self._response(status := self._feed.now()), status.is_over))
        if not self._publishing or self._publishing.done():
            self._publishing = asyncio.create_task(self._publish(status))
        self._mailboxes.add(mailbox)
        try:
            is_last = False
            while not is_last:
                response, is_last = await mailbox.get()
                yield response
        finally:
            self._mailboxes.remove(mailbox)

    async def _publish(self, known: RunStatus) -> None:
        """Sends each change since `known` to every watcher, for as long as there is one."""
        size, cost = 0, 0.0

        def pause() -> float:
            return max(size * len(self._mailboxes) / _BYTES_PER_SECOND, cost / _LOAD)

        # The coordinator's loop meets the same error, such as a damaged list of invites, and stops.
        with suppress(FedgantError, OSError):
            async for status in self._feed.changes(pause):
                if not self._mailboxes:
                    return
                if status != known:
                    start = time.thread_time()
                    known, response = status, self._response(status)
                    size, cost = len(response), time.thread_time() - start
                    self._deliver(response, status.is_over)

    def _deliver(self, response: Framed, is_last: bool) -> None:
        for mailbox in self._mailboxes:
            if mailbox.full():
                mailbox.get_nowait()
            mailbox.put_nowait((response, is_last))

    def _response(self, status: RunStatus) -> Framed:
        return Framed(pb.WatchStatusResponse(status=self._message(status)).SerializeToString())

    def _message(self, status: RunStatus) -> pb.RunStatus:
        kept = len(self._closed.rounds)
        rest = to_message(status.model_copy(update={"rounds": status.rounds[kept:]}))
        message = pb.RunStatus()
        message.CopyFrom(self._closed)
        message.MergeFrom(rest)
        self._closed.rounds.extend(rest.rounds[:-1])
        return message
