"""The status as messages, made once for all who watch it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cache, partial

from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError
from fedgant.common.wire.chunks import Framed
from fedgant.common.wire.status import change_between, to_message
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.status_views import for_member, for_others, one_round, with_site

_BYTES_PER_SECOND = 1 << 20
"""What all watchers of one form together are sent."""
_LOAD = 0.02
"""The part of its time that the coordinator spends on making their messages."""

Member = str | None
"""The client whose invite a caller shows, or None for a caller who sees everything."""
_Mailbox = asyncio.Queue[tuple[Framed, bool]]


class StatusStreams:
    """Answers the calls for the status, at a cost that grows with neither watchers nor rounds."""

    def __init__(self, ledger: Ledger, feed: StatusFeed) -> None:
        self._ledger, self._feed = ledger, feed
        self._forms = {brief: _Form(ledger, feed, brief) for brief in (False, True)}

    def now(self, request: pb.GetStatusRequest, member: Member) -> pb.RunStatus:
        if not request.HasField("round"):
            form = self._forms[request.brief]
            return form.whole(self._feed.now(request.brief), member, request.site)
        status = one_round(self._feed.now(brief=True), self._ledger.state, request.round)
        if not status.rounds:
            raise RefusalError(RefusalKind.NOT_HELD, f"Round {request.round} has not started.")
        return to_message(status if member is None else for_member(status, member))

    def watch(self, changes: bool, member: Member) -> AsyncIterator[Framed]:
        # A whole status is too costly to make for each member at each change.
        return self._forms[changes].watch(member if changes else member and "")


class _Form:
    """The whole status or the brief one, with its watchers. Those of the brief one get changes."""

    def __init__(self, ledger: Ledger, feed: StatusFeed, brief: bool) -> None:
        self._ledger, self._feed, self._brief = ledger, feed, brief
        self._closed = {"rounds": pb.RunStatus(), "round_sites": pb.RunStatus()}
        """Each has only that field, for the rounds that can no longer change."""
        self._mailboxes = defaultdict[Member, set[_Mailbox]](set)
        self._sent: dict[Member, Framed] = {}
        self._known: RunStatus | None = None
        self._publishing: asyncio.Task[None] | None = None
        self._pause = 0.0

    async def watch(self, member: Member) -> AsyncIterator[Framed]:
        """The responses to WatchStatus. A watcher that falls behind skips to the newest."""
        status, mailbox = self._feed.now(self._brief), _Mailbox(maxsize=1)
        # The next change must be from what the newcomer is sent.
        if self._brief or not self._mailboxes:
            self._deliver(status)
        mailbox.put_nowait((self._response(status, member), status.is_over))
        if not self._publishing or self._publishing.done():
            self._publishing = asyncio.create_task(self._publish())
        self._mailboxes[member].add(mailbox)
        self._sent.pop(member, None)
        try:
            is_last = False
            while not is_last:
                response, is_last = await mailbox.get()
                yield response
        finally:
            self._mailboxes[member].remove(mailbox)
            if not self._mailboxes[member]:
                del self._mailboxes[member]
                self._sent.pop(member, None)

    async def _publish(self) -> None:
        """Sends each change to every watcher, for as long as there is one."""
        # The coordinator's loop meets the same error, such as a damaged list of invites, and stops.
        with suppress(FedgantError, OSError):
            async for status in self._feed.changes(lambda: self._pause, self._brief):
                if not self._mailboxes:
                    return
                self._deliver(status)

    def _deliver(self, status: RunStatus) -> None:
        known, self._known = self._known, status
        if not (known and self._mailboxes) or status == known:
            self._pause = 0
            return
        start, size = time.thread_time(), 0
        change_for = self._changes(known, status)
        for member, mailboxes in self._mailboxes.items():
            whole = cache(partial(self._response, status, member))
            response = change_for(member) if change_for else whole()
            # Or a member could tell from an empty message when another has been heard from.
            if response == self._sent.get(member):
                continue
            self._sent[member] = response
            for mailbox in mailboxes:
                if is_behind := mailbox.full():
                    mailbox.get_nowait()
                mailbox.put_nowait((sent := whole() if is_behind else response, status.is_over))
                size += len(sent)
        self._pause = max(size / _BYTES_PER_SECOND, (time.thread_time() - start) / _LOAD)

    def _changes(self, known: RunStatus, status: RunStatus) -> Callable[[Member], Framed] | None:
        """What makes each viewer's change, unless only the whole status will do."""
        if not (self._brief and (change := change_between(known, status))):
            return None
        before, after = ({c.name: c for c in one.clients} for one in (known, status))

        @cache
        def seen_by_all() -> list[str]:
            return [
                client.name
                for client in change.clients
                if client.name not in before
                or for_others(client) != for_others(before[client.name])
            ]

        def change_for(member: Member) -> Framed:
            shown = change
            if member:
                names = dict.fromkeys([*seen_by_all(), member])
                clients = tuple(after[name] for name in names if name in after)
                shown = self._narrowed(change.model_copy(update={"clients": clients}), member)
            return _framed(to_message(shown), is_change=True)

        return change_for

    def _response(self, status: RunStatus, member: Member) -> Framed:
        return _framed(self.whole(status, member))

    def _narrowed(self, status: RunStatus, member: Member, site: str = "") -> RunStatus:
        if site := member or site:
            status = with_site(status, self._ledger.state, site)
        return status if member is None else for_member(status, member)

    def whole(self, status: RunStatus, member: Member, site: str = "") -> pb.RunStatus:
        """The rounds that every viewer is shown alike are encoded only once."""
        is_for_one, shown = bool(member or site), self._narrowed(status, member, site)
        alike = ["rounds"] * (not (is_for_one and self._brief))
        alike += ["round_sites"] * (not is_for_one and member is None)
        message, new = pb.RunStatus(), {}
        for field in alike:
            closed = getattr(self._closed[field], field)
            del closed[max(len(status.rounds) - 1, 0) :]
            message.MergeFrom(self._closed[field])
            new[field] = getattr(shown, field)[len(closed) :]
        message.MergeFrom(rest := to_message(shown.model_copy(update=new)))
        for field in alike:
            getattr(self._closed[field], field).extend(getattr(rest, field)[:-1])
        return message


def _framed(message: pb.RunStatus, is_change: bool = False) -> Framed:
    response = pb.WatchStatusResponse(status=message, is_change=is_change)
    return Framed(response.SerializeToString(deterministic=True))
