"""The status as messages, made once for all who watch it."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cache

from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError
from fedgant.common.wire.chunks import Framed
from fedgant.common.wire.status import change_between, to_message
from fedgant.proto import coordinator_pb2 as pb
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.state import State
from fedgant.server.logic.status_views import for_member, for_others, one_round, with_site

_BYTES_PER_SECOND = 1 << 20
"""What all watchers of one form together are sent."""
_LOAD = 0.02
"""The part of its time that the coordinator spends on making their messages."""

Member = str | None
"""The client whose invite a caller shows, or None for a caller who sees everything."""
_Mailbox = asyncio.Queue[tuple[Framed, bool] | None]
"""A response and whether it is the last, or None for a watcher that needs a whole status."""


class StatusStreams:
    """Answers the calls for the status, at a cost that grows with neither watchers nor rounds."""

    def __init__(self, ledger: Ledger, feed: StatusFeed) -> None:
        self._ledger, self._feed = ledger, feed
        self._forms = {brief: _Form(ledger, feed, brief) for brief in (False, True)}

    def now(self, request: pb.GetStatusRequest, member: Member) -> pb.RunStatus:
        if not request.HasField("round"):
            form = self._forms[request.brief]
            return form.whole(
                self._feed.now(request.brief), self._ledger.state, member, request.site
            )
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
        self._state = ledger.state
        """That of the known status."""
        self._publishing: asyncio.Task[None] | None = None
        self._pause = 0.0

    async def watch(self, member: Member) -> AsyncIterator[Framed]:
        """The responses to WatchStatus. A watcher that falls behind skips to the newest."""
        self._mailboxes[member].add(mailbox := _Mailbox(maxsize=1))
        mailbox.put_nowait(None)
        try:
            is_last = False
            while not is_last:
                response, is_last = await mailbox.get() or self._start_afresh(member)
                yield response
        finally:
            self._mailboxes[member].remove(mailbox)
            if not self._mailboxes[member]:
                del self._mailboxes[member]
                self._sent.pop(member, None)

    def _start_afresh(self, member: Member) -> tuple[Framed, bool]:
        self._sent.pop(member, None)
        if not self._publishing or self._publishing.done():
            self._known, self._state = self._feed.now(self._brief), self._ledger.state
            self._publishing = asyncio.create_task(self._publish())
        # The next change is from the known status, even if that is a moment old.
        status = self._known if self._brief and self._known else self._feed.now(self._brief)
        return _framed(self.whole(status, self._state, member)), status.is_over

    async def _publish(self) -> None:
        """Sends each change to every watcher, for as long as there is one."""
        # The coordinator's loop meets the same error, such as a damaged list of invites, and stops.
        with suppress(FedgantError, OSError):
            async for status in self._feed.changes(lambda: self._pause, self._brief):
                if not self._mailboxes:
                    return
                self._deliver(status)

    def _deliver(self, status: RunStatus) -> None:
        known, self._known, self._state = self._known, status, self._ledger.state
        if not known or status == known:
            self._pause = 0
            return
        start, size = time.thread_time(), 0
        change_for = self._changes(known, status)
        for member, mailboxes in self._mailboxes.items():
            response = change_for(member) if change_for else None
            response = response or _framed(self.whole(status, self._state, member))
            # Or a member could tell from an empty message when another has been heard from.
            if response == self._sent.get(member):
                continue
            self._sent[member], size = response, size + len(response) * len(mailboxes)
            for mailbox in mailboxes:
                if is_behind := mailbox.full():
                    mailbox.get_nowait()
                # Its whole status is made once it reads, so one that is stuck slows no other.
                mailbox.put_nowait(None if is_behind and change_for else (response, status.is_over))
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
                shown = _narrowed(
                    change.model_copy(update={"clients": clients}), self._state, member
                )
            return _framed(to_message(shown), is_change=True)

        return change_for

    def whole(
        self, status: RunStatus, state: State, member: Member, site: str = ""
    ) -> pb.RunStatus:
        """The rounds that every viewer is shown alike are encoded only once."""
        is_for_one, shown = bool(member or site), _narrowed(status, state, member, site)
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


def _narrowed(status: RunStatus, state: State, member: Member, site: str = "") -> RunStatus:
    if site := member or site:
        status = with_site(status, state, site)
    return status if member is None else for_member(status, member)


def _framed(message: pb.RunStatus, is_change: bool = False) -> Framed:
    response = pb.WatchStatusResponse(status=message, is_change=is_change)
    return Framed(response.SerializeToString(deterministic=True))
