"""Clients' comings and goings: joining, asking for tasks, and leaving."""

import asyncio
import hashlib
import time
from collections.abc import Callable

from fedgant.common.network import HEARTBEAT_SECONDS
from fedgant.server.ledger import Ledger
from fedgant.server.logic.admission import Applicant, Contested, admit
from fedgant.server.logic.refusal import Ground, RefusalError
from fedgant.server.logic.state import Client
from fedgant.server.logic.tasks import Task, task_for

_CONTEST_POLL_SECONDS = 0.2


def hash_ticket(ticket: str) -> str:
    """Tickets are stored hashed, so that reading a run folder lets nobody act as a client."""
    return hashlib.sha256(ticket.encode()).hexdigest()


class Reception:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._presence = ledger.presence
        self._names = {c.ticket_hash: c.name for c in ledger.state.clients.values()}

    def check_run(self, run_id: str) -> None:
        if run_id != self._ledger.state.charter.plan.run_id:
            raise RefusalError(
                Ground.NOT_CURRENT, "The coordinator has started another run. Join again."
            )

    def identify(self, ticket: str) -> str:
        ticket_hash = hash_ticket(ticket)
        name = self._names.get(ticket_hash)
        if name is None or self._ledger.state.clients[name].ticket_hash != ticket_hash:
            raise RefusalError(
                Ground.NOT_CURRENT,
                "The coordinator no longer knows this client: another process has taken its seat, "
                "or another run has started. Join again if that was not meant.",
            )
        return name

    async def join(self, applicant: Applicant) -> Client:
        asked_at = time.time()
        while True:
            seat = admit(self._ledger.state, applicant, self._presence.connected(time.time()))
            if not isinstance(seat, Contested):
                break
            if self._presence.all_heard_since(seat.holders, asked_at):
                raise seat.refusal
            await asyncio.sleep(_CONTEST_POLL_SECONDS)
        self._ledger.record(seat)
        self._names[seat.ticket_hash] = seat.name
        self._presence.hear(seat.name, time.time())
        self._presence.departed.discard(seat.name)
        return self._ledger.state.clients[seat.name]

    async def next_task(self, ticket: str, is_known: Callable[[Task], bool]) -> Task:
        name = self.identify(ticket)
        self._presence.hear(name, time.time())
        deadline = time.monotonic() + HEARTBEAT_SECONDS
        try:
            while is_known(task := task_for(self._ledger.state, name)):
                if (left := deadline - time.monotonic()) <= 0:
                    break
                await self._ledger.changed(within=left)
        except asyncio.CancelledError:
            # The connection closed, so a restarted client need not wait out the silence.
            self._presence.lose(name)
            self._ledger.notify()
            raise
        return task

    def leave(self, ticket: str) -> None:
        name = self.identify(ticket)
        self._presence.lose(name)
        self._presence.departed.add(name)
        self._ledger.notify()
