"""Replacing a damaged stored file with a copy from a client that still has one."""

import asyncio

from fedgant.common.errors import FedgantError
from fedgant.common.files import read_in_pieces
from fedgant.common.text import listed
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.log import RunLog
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic.events import BundleDropped, DeadlinesMoved
from fedgant.server.logic.stored_files import bundle_with, files_of_round, holders_of
from fedgant.server.logic.tasks import ACCEPTED, Verdict
from fedgant.server.service.uploads import Upload, Uploads
from fedgant.server.storage.blobs import DamagedFileError, Incoming

ANSWER_SECONDS = 120.0
"""How long a client, which may be restarting, has to begin sending its copy."""
_COPY = "copy"
_MOST_ASKED = 8
_POLL_SECONDS = 0.5


class Restorer:
    """Asks clients for one file at a time. A copy has the same hash, so it changes no result."""

    def __init__(
        self, ledger: Ledger, uploads: Uploads, log: RunLog, status: StatusFeed, max_size: int
    ) -> None:
        self._ledger = ledger
        self._blobs = ledger.folder.blobs
        self._log = log
        self._status = status
        self._max_size = max_size
        self._uploads = uploads
        self._wanted = ""
        self._asked: set[str] = set()
        self._sending = 0

    async def restore(self, digest: str) -> None:
        """Returns once the file is whole, or raises an error that names it."""
        ledger, start = self._ledger, self._ledger.clock.seconds()
        if not (damage := await self._damage(digest)):
            return
        if bundle := bundle_with(ledger.state, digest):
            ledger.record(BundleDropped(number=bundle.number))
            return
        if digest == ledger.state.final_model and ledger.folder.model.exists():
            await asyncio.to_thread(self._blobs.put, read_in_pieces(ledger.folder.model))
        attendance = ledger.attendance()
        holders = [n for n in holders_of(ledger.state, digest) if not attendance.is_revoked(n)]
        asked = sorted(holders, key=attendance.is_away)[:_MOST_ASKED]
        news = f"{damage.path} {damage.problem}"
        if asked and await self._damage(digest):
            self._log.write(None, f"{news}. Asking {listed(asked)} for a copy")
            await self._ask(digest, asked)
        if await self._damage(digest):
            tried = f", and no copy came from {listed(asked)}" if asked else ""
            self._log.write(None, f"Stopping, because {news}{tried}")
            raise FedgantError(f"{news}{tried}. {self._advice(digest)}")
        self._log.write(None, f"{damage.path} is whole again")
        round_ = ledger.state.open_round
        if ledger.state.open_tests or (round_ and round_.stage == "training"):
            # Nobody could pull the model meanwhile.
            ledger.record(DeadlinesMoved(seconds=ledger.clock.seconds() - start, at=ledger.now()))

    def wanted_from(self, name: str, can_resend: bool) -> str:
        """The hash of the file that this client is to send, or an empty string."""
        if not can_resend:
            self._asked.discard(name)
        return self._wanted if name in self._asked else ""

    async def take(self, name: str, digest: str, upload: Upload) -> Verdict:
        if name not in self._asked or digest != self._wanted:
            return Verdict("STALE", "it is not wanted")
        self._sending += 1
        try:
            is_copy = 0 < upload.size <= self._max_size and await self._keep(name, digest, upload)
        finally:
            self._sending -= 1
            if digest != self._wanted:
                self._uploads.drop_kind(_COPY)
        if digest == self._wanted:
            self._asked -= set(self._asked) if is_copy else {name}
            self._ledger.notify()
        return ACCEPTED if is_copy else Verdict("REJECTED", "it is not the wanted file")

    async def _keep(self, name: str, digest: str, upload: Upload) -> bool:
        async def judge(file: Incoming) -> bool:
            await asyncio.to_thread(file.sync)
            if file.digest == digest:
                self._blobs.keep(file)
            return file.digest == digest

        return await self._uploads.take(name, _COPY, upload, judge)

    async def _ask(self, digest: str, names: list[str]) -> None:
        """Waits until one has sent the file, all lack it, or their time is up."""
        clock = self._ledger.clock
        self._wanted, self._asked = digest, set(names)
        self._status.show_wait(f"a copy of a damaged file, from {listed(names)}")
        begun_by = clock.seconds() + ANSWER_SECONDS
        ended_by = begun_by + self._ledger.state.settings.federation.round_timeout
        while self._asked and clock.seconds() < (ended_by if self._sending else begun_by):
            if self._sending:
                # An upload that is cut may resume.
                begun_by = min(clock.seconds() + ANSWER_SECONDS, ended_by)
            await self._ledger.changed(within=_POLL_SECONDS)
        self._wanted, self._asked = "", set()
        self._uploads.drop_kind(_COPY)
        self._status.show_wait(None)

    async def _damage(self, digest: str) -> DamagedFileError | None:
        try:
            await asyncio.to_thread(self._blobs.checked, digest)
        except DamagedFileError as damage:
            return damage
        return None

    def _advice(self, digest: str) -> str:
        state = self._ledger.state
        if digest == state.charter.initial_model:
            return "Run the command again, which builds that model anew."
        advice = "Restore it from a backup, and run the command again."
        files = files_of_round(state.open_round) if state.open_round else ()
        if state.rounds_done and digest in (*files, *state.server_state.values()):
            return f"{advice} Or first end the run without this round, by `fedgant stop --now`."
        return advice
