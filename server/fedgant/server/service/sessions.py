"""Clients' sessions: joining, asking for tasks, and leaving."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from fedgant.common.files import sha256
from fedgant.common.wire.network import HEARTBEAT_SECONDS
from fedgant.server.access.gate import SEAT_CHECK
from fedgant.server.live.contacts import Stated
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic.admission import Applicant, Contested, admit, shut_out
from fedgant.server.logic.amendments import is_past_amending
from fedgant.server.logic.events import ResultsCollected, TermsRefused
from fedgant.server.logic.refusal import RefusalError, RefusalKind
from fedgant.server.logic.state import Client
from fedgant.server.logic.tasks import Task, task_for

_CONTEST_POLL_SECONDS = 0.2
MANY_CLIENTS = 200
"""Above this many clients, heartbeats are half as frequent. A thousand would take half a core."""
_SPARE_REFUSALS = 20
"""The refusals of the terms that are kept beyond one for each seat. More could fill the store."""


def hash_ticket(ticket: str) -> str:
    """Hashes a ticket for storage, so that reading a run folder lets nobody act as a client."""
    return sha256(ticket.encode())


class Sessions:
    """Seats clients, identifies them by their tickets, and gives them their tasks."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._presence = ledger.presence
        self._names = {c.ticket_hash: c.name for c in ledger.state.clients.values()}

    def check_run(self, run_id: str) -> None:
        if run_id != self._ledger.state.charter.plan.run_id:
            raise RefusalError(
                RefusalKind.NOT_CURRENT, "The coordinator has started another run. Join again."
            )

    def check_claim(self, name: str | None, invited_name: str | None) -> None:
        """Refuses a caller that may not act as `name`. A plaintext one has no `invited_name`."""
        if invited_name and name not in (None, invited_name):
            raise RefusalError(
                RefusalKind.NOT_ALLOWED,
                f"This invite is for {invited_name}, and acts only as that.",
            )
        if not invited_name and any(
            i.name == name for i in self._ledger.folder.invite_list.invitees()
        ):
            raise RefusalError(
                RefusalKind.NOT_ALLOWED,
                f"{name} is an invited name. Join with its invite file, or choose another --name.",
            )

    def holder_of(self, ticket: str) -> str | None:
        ticket_hash = hash_ticket(ticket)
        client = self._ledger.state.clients.get(self._names.get(ticket_hash, ""))
        return client.name if client and client.ticket_hash == ticket_hash else None

    def identify(self, ticket: str, invited_name: str | None) -> str:
        name = self.holder_of(ticket)
        self.check_claim(name, invited_name)
        if name is None:
            raise RefusalError(
                RefusalKind.NOT_CURRENT,
                "The coordinator no longer knows this client: another process has taken its seat, "
                "or another run has started. Join again if that was not meant.",
            )
        self._check_not_revoked(name)
        SEAT_CHECK.set(partial(self._check_not_revoked, name))
        return name

    def _check_not_revoked(self, name: str) -> None:
        if self._is_revoked(name):
            raise shut_out(name)

    def _is_revoked(self, name: str) -> bool:
        state = self._ledger.state
        # No event lets a client back in once the record is closed, but a new invite still does.
        return name in state.revoked and (
            not is_past_amending(state) or self._ledger.attendance().is_revoked(name)
        )

    async def join(self, applicant: Applicant) -> Client:
        asked_at = self._ledger.clock.seconds()
        while True:
            self._ledger.follow_invites()
            seat = admit(self._ledger.state, applicant, self._ledger.attendance())
            if not isinstance(seat, Contested):
                break
            if self._presence.all_heard_since(seat.holders, asked_at):
                raise seat.refusal
            await asyncio.sleep(_CONTEST_POLL_SECONDS)
        # A client that repeats its call has nothing new to record.
        held = self._ledger.state.clients.get(seat.name)
        has_refused = any(refusal.name == seat.name for refusal in self._ledger.state.refusals)
        is_same = held and (held.ticket_hash, held.max_rounds) == (
            seat.ticket_hash,
            seat.max_rounds,
        )
        if not is_same or seat.afresh or has_refused:
            self._ledger.record(seat)
        self._names[seat.ticket_hash] = seat.name
        self._presence.note_alive(seat.name)
        self._presence.departed.discard(seat.name)
        return self._ledger.state.clients[seat.name]

    def note_refused_terms(self, name: str | None, setting: str) -> None:
        state, refusal = self._ledger.state, TermsRefused(name=name, setting=setting)
        has_room = len(state.refusals) < state.settings.federation.clients + _SPARE_REFUSALS
        is_news = refusal not in state.refusals and state.phase in ("joining", "training")
        # Without invites, anyone can give the name of a client that is taking part.
        if has_room and is_news and name not in self._presence.connected():
            self._ledger.record(refusal)

    async def next_task(self, name: str, is_known: Callable[[Task], bool], stated: Stated) -> Task:
        self._presence.note_alive(name)
        contacts = self._ledger.contacts
        contacts.note_heartbeat(name, stated, self._ledger.now())
        is_crowd = self._ledger.state.settings.federation.clients > MANY_CLIENTS
        held_for = HEARTBEAT_SECONDS * (2 if is_crowd else 1) + self._presence.extra_seconds
        deadline = time.monotonic() + held_for
        try:
            while is_known(task := task_for(self._ledger.state, name)):
                contacts.note_task(name, task)
                left = deadline - time.monotonic()
                if left <= 0 or self._is_revoked(name):
                    break
                await self._ledger.task_changed(name, within=left)
        except asyncio.CancelledError:
            # The connection closed, so a restarted client need not wait out the silence.
            self._presence.note_lost(name)
            self._ledger.notify()
            raise
        contacts.note_task(name, task)
        return task

    def leave(self, name: str) -> None:
        state = self._ledger.state
        if state.phase == "done" and name not in state.collected:
            self._ledger.record(ResultsCollected(name=name))
        self._presence.note_lost(name)
        self._presence.departed.add(name)
        self._ledger.notify()
