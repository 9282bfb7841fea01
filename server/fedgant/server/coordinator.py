"""Carries a run forward: does what the round logic asks, until the run is over."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from fedgant.common.documents.status import Progress
from fedgant.common.errors import FedgantError
from fedgant.common.models.devices import is_out_of_memory
from fedgant.common.tensors.layout import Layout
from fedgant.common.tensors.state_dicts import parameter_names
from fedgant.common.text import Say, listed
from fedgant.server.aggregation.divergence import DivergedError
from fedgant.server.aggregation.round import Workshop
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.log import Logbook, Lookout
from fedgant.server.logic import events, rounds
from fedgant.server.logic.state import State, files_needed
from fedgant.server.report.files import write_model
from fedgant.server.service.downloads import Downloads
from fedgant.server.service.servicer import Servicer
from fedgant.server.service.submissions import Submissions
from fedgant.server.startup.preparation import Preparation
from fedgant.server.stop_requests import apply_stop_request
from fedgant.server.storage.folders import RunFolder

MAX_COLLECTION_SECONDS = 600.0
"""The longest that the coordinator waits for connected clients to collect their results."""
RETURN_SECONDS = 60.0
"""The same for one that is not connected, and may be restarting."""

_POLL_SECONDS = 0.5
"""Silence, a revoked invite and a request to stop all come without an event."""


class Coordinator:
    def __init__(
        self,
        folder: RunFolder,
        preparation: Preparation,
        clients_outlive: bool,
        echo: Say | None = None,
    ) -> None:
        """`clients_outlive` says that a resumed run's clients may still be alive."""
        self.ledger = Ledger(folder, Logbook(folder.log, echo))
        classifier, frozen = preparation.classifier, preparation.frozen
        self._workshop = Workshop(folder, classifier, preparation.test, frozen)
        self._fault: Exception | None = None
        diffs = Layout.of_diff(
            classifier.model, self.ledger.state.settings.compression.diffs, frozen
        )
        downloads = Downloads(self.ledger, parameter_names(classifier.model), frozen)
        self.servicer = Servicer(self.ledger, Submissions(self.ledger, diffs), downloads)
        if clients_outlive:
            # They keep their seats while they reconnect.
            for name in self.ledger.state.clients.keys() - self.ledger.state.collected:
                self.ledger.presence.hear(name, time.time())
        self._lookout = Lookout(self.ledger)

    def start(self) -> None:
        self._apply_stop_request()
        self.ledger.record(events.RunStarted(at=time.time()))

    def note_refusal(self, name: str | None, text: str) -> None:
        self.ledger.logbook.write_refusal(len(self.ledger.state.rounds), name, text)

    def note_fault(self, error: Exception) -> None:
        self._fault = error
        self.ledger.notify()

    async def drive(self) -> None:
        """Returns when the run is done or has failed."""
        ledger = self.ledger
        while step := self._next_step():
            match step:
                case rounds.Wait():
                    self._lookout.note_wait(step.reason)
                    await ledger.changed(min(step.until - time.time(), _POLL_SECONDS))
                case rounds.Aggregate():
                    close = self._workshop.close_round
                    work = partial(close, ledger.state, step.round, ledger.bytes_down)
                    ledger.record(await self._in_workshop(work))
                    ledger.bytes_down = 0
                    await asyncio.to_thread(self._prune, ledger.state)
                case rounds.Score():
                    ledger.log(None, "The rounds are over. Working out the results")
                    loop = asyncio.get_running_loop()
                    ledger.record(await self._in_workshop(partial(self._score, loop)))
                case _:
                    ledger.record(step)
        ledger.folder.blobs.drop_spares()
        if ledger.state.failure and ledger.state.rounds_done:
            write_model(ledger.folder, ledger.folder.blobs, ledger.state)

    def _prune(self, state: State) -> None:
        # Only diffs are written over, since a slow client may still be pulling an old model.
        recent = state.rounds[-2:] if state.phase == "training" else ()
        diffs = {diff.file for round_ in recent for diff in round_.diffs.values()}
        self.ledger.folder.blobs.prune(files_needed(state), reusable=diffs)

    def _next_step(self) -> rounds.Step | None:
        if self._fault:
            raise self._fault
        self._apply_stop_request()
        attendance = self.ledger.attendance()
        self._lookout.note_attendance(attendance)
        return rounds.next_step(self.ledger.state, time.time(), attendance)

    def _apply_stop_request(self) -> None:
        apply_stop_request(self.ledger.folder, self.ledger.state, self.ledger.record)

    async def wait_for_collection(self) -> None:
        """Waits for clients to collect the results, or to hear of the failure."""
        ledger, start = self.ledger, time.monotonic()
        while awaited := self._awaited_at_the_end(time.monotonic() - start):
            self._lookout.note_wait(f"{listed(awaited)} to hear how the run has ended")
            await ledger.changed(within=_POLL_SECONDS)

    def _awaited_at_the_end(self, waited: float) -> list[str]:
        state, attendance = self.ledger.state, self.ledger.attendance()
        staying = state.clients.keys() - state.collected - self.ledger.presence.departed
        may_return = state.phase == "done" and waited < RETURN_SECONDS
        return [
            name
            for name in sorted(staying if waited < MAX_COLLECTION_SECONDS else ())
            if attendance.is_connected(name)
            or (may_return and not attendance.is_given_up(state, name))
        ]

    def finish(self) -> None:
        """A finished run is never resumed, so this is the last thing that a coordinator does."""
        if self.ledger.state.phase == "done" and not self.ledger.state.finished:
            self.ledger.record(events.RunFinished())

    async def _in_workshop(self, work: Callable[[], events.Event]) -> events.Event:
        try:
            return await asyncio.to_thread(work)
        except asyncio.CancelledError:
            self._workshop.abandon()
            raise
        except DivergedError as error:
            return rounds.failed_round(self.ledger.state, str(error))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise FedgantError(
                "The coordinator's GPU is out of memory. Use --device cpu."
            ) from None

    def _score(self, loop: asyncio.AbstractEventLoop) -> events.RunScored:
        def show(progress: Progress) -> None:
            loop.call_soon_threadsafe(self.ledger.show_scoring, progress)

        return self._workshop.conclude(self.ledger.state, show)
