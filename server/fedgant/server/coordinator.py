"""The main loop of a run, which does what the round logic asks until the run is over."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import NoReturn

from fedgant.common.documents.status import Progress
from fedgant.common.errors import FedgantError, is_out_of_memory
from fedgant.common.limits import MAX_SAMPLE_BATCH_BYTES
from fedgant.common.models.layers import freeze
from fedgant.common.tensors.layout import Layout
from fedgant.common.tensors.state_dicts import parameter_names
from fedgant.common.text import listed
from fedgant.server.access.signing import refuse_second_report, sign_report
from fedgant.server.aggregation.bundles import BundleMaker, is_cheap
from fedgant.server.aggregation.class_weights import balanced_weights
from fedgant.server.aggregation.divergence import DivergedError
from fedgant.server.aggregation.masked_sum import UnmaskingError, roster_weights
from fedgant.server.aggregation.round import RoundCloser
from fedgant.server.amend_requests import POLL_SECONDS, take_requests
from fedgant.server.evaluation.pooling import close_evaluation
from fedgant.server.live.ledger import Ledger
from fedgant.server.live.log import RunLog
from fedgant.server.live.status_feed import StatusFeed
from fedgant.server.logic import events, masking, retraining, rounds
from fedgant.server.logic.early_stopping import failed_round
from fedgant.server.logic.state import SiteTests, State
from fedgant.server.logic.stored_files import files_needed
from fedgant.server.logic.waiting import Wait
from fedgant.server.presentation.tensorboard import TensorBoardWriter
from fedgant.server.report.files import write_model
from fedgant.server.results import Scorer
from fedgant.server.service.downloads import Downloads
from fedgant.server.service.restoration import Restorer
from fedgant.server.service.servicer import Servicer
from fedgant.server.service.sessions import MANY_CLIENTS
from fedgant.server.service.submissions import Submissions
from fedgant.server.service.uploads import Uploads
from fedgant.server.startup.preparation import Preparation
from fedgant.server.stop_requests import apply_stop_request
from fedgant.server.storage.blobs import DamagedFileError
from fedgant.server.storage.folders import RunFolder

MAX_COLLECTION_SECONDS = 600.0
"""How long the coordinator waits for connected clients to collect their results.

A download that is still moving gets federation.round_timeout more.
"""
RETURN_SECONDS = 60.0
"""How long it waits for one that is not connected, and may be restarting."""

_POLL_SECONDS = 0.5
"""Silence, a revoked invite and a request to stop all come without an event."""
_LOAD = 0.03
"""The most of its time that the coordinator spends on finding that it must still wait."""
_EXTRA_SECONDS_FOR_OWN_CROWD = 20.0
"""What a heartbeat lasts beyond the protocol's limit, if the run hosts many clients itself."""


class Coordinator:
    """The loop of a run, with its ledger, the ledger's observers and the gRPC handlers."""

    def __init__(
        self,
        folder: RunFolder,
        preparation: Preparation,
        clients_outlive: bool,
        echo: logging.Handler | None = None,
    ) -> None:
        """Loads the run. `clients_outlive` says that a resumed run's clients may still be alive."""
        self.ledger = ledger = Ledger(folder)
        refuse_second_report(folder, ledger.state)
        sign_report(folder, ledger.state)
        if clients_outlive:
            # They keep their seats while they reconnect.
            for name in ledger.state.clients.keys() - ledger.state.collected:
                ledger.presence.note_alive(name)
        elif ledger.state.settings.federation.clients > MANY_CLIENTS:
            ledger.presence.extra_seconds = _EXTRA_SECONDS_FOR_OWN_CROWD
        self.log, self.status = RunLog(ledger, echo), StatusFeed(ledger)
        self._tensorboard = TensorBoardWriter(folder.tensorboard_file)
        ledger.observers += [self.log.observe, self._write_for_tensorboard]

        classifier, frozen = preparation.classifier, preparation.frozen
        self._preparation = preparation
        # Local layers never change here, and no diff has them.
        freeze(classifier.model, preparation.local)
        unsent = frozen | preparation.local
        self._closer = RoundCloser(
            folder.blobs, ledger.state.settings.federation, classifier, preparation.test, unsent
        )
        self._bundles = BundleMaker(folder.blobs, classifier.model, frozen)
        self._fault: Exception | None = None
        self._looked_at = 0.0
        """This thread's CPU time when it last began to look at the run."""
        self._cancelled = threading.Event()
        # All long work passes through the model, so this is where it can be stopped.
        classifier.register_forward_pre_hook(lambda *_: self._raise_if_cancelled())

        diffs = Layout.of_diff(classifier.model, ledger.state.settings.compression.diffs, unsent)
        masked = Layout(self._closer.masked_sum.fixed_point.form)
        downloads = Downloads(
            ledger, parameter_names(classifier.model), frozen, self._closer.corrections
        )
        largest_file = Layout.of_model(classifier.model, "none", set()).max_file_size
        uploads = Uploads(ledger, self.log)
        self._restorer = Restorer(
            ledger, uploads, self.log, self.status, largest_file + MAX_SAMPLE_BATCH_BYTES
        )
        self.servicer = Servicer(
            ledger,
            self.status,
            Submissions(ledger, uploads, diffs, masked),
            uploads,
            downloads,
            self._restorer,
        )

    def start(self) -> None:
        self.ledger.clock.keep_ticking()
        self._apply_stop_request()
        self.ledger.record(events.RunStarted(at=self.ledger.now()))
        self._keep_taking_amendments()

    def _keep_taking_amendments(self) -> None:
        """Apart from the run's steps, since one of those may take minutes."""
        ledger = self.ledger

        def now() -> float:
            # After the host has slept, the report must still give the true time.
            ledger.follow_system_clock()
            return ledger.now()

        try:
            take_requests(ledger.folder, lambda: ledger.state, ledger.record, now)
        except (FedgantError, OSError) as error:
            self.note_fault(error)
        asyncio.get_running_loop().call_later(POLL_SECONDS, self._keep_taking_amendments)

    def timeout(self, seconds: float) -> AbstractAsyncContextManager[None]:
        return self.ledger.clock.timeout(seconds)

    def note_refusal(self, name: str | None, text: str) -> None:
        self.log.note_refusal(name, text)

    def note_fault(self, error: Exception) -> None:
        if not self._fault or isinstance(self._fault, DamagedFileError):
            self._fault = error
        self.ledger.notify()

    async def drive(self) -> None:
        """Takes step after step, and returns when the run is done or has failed."""
        ledger = self.ledger
        with self.status.shared_with_the_folder():
            while step := await self._next_step():
                try:
                    await self._take(step)
                except DamagedFileError as damage:
                    await self._restorer.restore(damage.digest)
        if ledger.state.settings.privacy.secure_aggregation:
            # A round that was dropped, or a late answer, must leave no share behind.
            ledger.folder.blobs.prune(files_needed(ledger.state))
        ledger.folder.blobs.drop_spent()
        if ledger.state.failure and ledger.state.rounds_done:
            write_model(ledger.folder, ledger.folder.blobs, ledger.state)

    async def _take(self, step: rounds.Step) -> None:
        ledger = self.ledger
        match step:
            case Wait() if self._closer.running_sum.can_grow(ledger.state):
                await asyncio.to_thread(self._closer.running_sum.grow, ledger.state)
            case Wait():
                self.log.note_wait(step.reason)
                await self._await_change(min(step.until - ledger.now(), _POLL_SECONDS))
            case rounds.WeighClasses():
                weights = balanced_weights(ledger.state)
                ledger.record(events.ClassWeightsSet(weights=weights, at=ledger.now()))
            case masking.FixRoster(names, threshold):
                roster = roster_weights(ledger.state, names, threshold)
                ledger.record(
                    events.RosterFixed(weights=roster, threshold=threshold, at=ledger.now())
                )
            case rounds.PoolSums():
                await self._pool(step.tests)
            case rounds.Aggregate():
                work = partial(self._closer.close, ledger.state, step.round)
                ledger.record(await self._off_the_loop(work))
                await asyncio.to_thread(self._prune, ledger.state)
            case retraining.OpenRetraining():
                folder, given = ledger.folder, self._preparation
                cheap = is_cheap(ledger.state.settings, given.classifier.model, given.frozen)
                await asyncio.to_thread(write_model, folder, folder.blobs, ledger.state)
                ledger.record(events.RetrainingOpened(is_cheap=cheap, at=ledger.now()))
            case retraining.OpenBundle():
                await self._step_bundle(partial(self._bundles.open, ledger.state, step))
            case retraining.AverageBundle():
                await self._step_bundle(partial(self._bundles.average, ledger.state, step.bundle))
            case events.RetrainingEnded():
                ledger.record(step)
                ledger.folder.blobs.prune(files_needed(ledger.state))
            case rounds.Score():
                self.log.write(None, "Working out the results")
                loop = asyncio.get_running_loop()
                ledger.record(await self._off_the_loop(partial(self._score, loop)))
                sign_report(ledger.folder, ledger.state)
            case _:
                ledger.record(step)

    async def _await_change(self, within: float) -> None:
        """Waits until the run is worth another look.

        A look goes through all clients, so one at each event would take time in the square of
        their number. After a costly one, events are left to gather.
        """
        cost, start = time.thread_time() - self._looked_at, time.monotonic()
        await self.ledger.changed(within)
        await asyncio.sleep(min(cost / _LOAD, within) - (time.monotonic() - start))

    async def _pool(self, tests: SiteTests) -> None:
        ledger = self.ledger
        with self.log.capturing():
            closed = await asyncio.to_thread(
                close_evaluation, ledger.state, tests, ledger.folder.blobs
            )
        # Sums that have come meanwhile are pooled at the next step.
        if ledger.state.open_tests == tests:
            ledger.record(closed)

    async def _step_bundle(self, work: Callable[[], events.Event]) -> None:
        ledger, before = self.ledger, self.ledger.state
        event, state = await self._off_the_loop(work), ledger.state
        # A diff or a solo model that has come meanwhile is taken in at the next step.
        is_same = state.retrained_members() == before.retrained_members()
        if is_same and state.open_bundle == before.open_bundle:
            ledger.record(event)
        # Not in a thread, since the next step's uploads may be stored at any moment.
        ledger.folder.blobs.prune(files_needed(ledger.state))

    def _prune(self, state: State) -> None:
        # Only diffs are written over, since a slow client may still be pulling an old model.
        recent = state.rounds[-2:] if state.phase == "training" else ()
        diffs = {diff.file for round_ in recent for diff in round_.diffs.values()}
        self.ledger.folder.blobs.prune(files_needed(state), reusable=diffs)

    def _write_for_tensorboard(self, event: events.Event, before: State, after: State) -> None:
        with self.log.capturing():
            self._tensorboard.observe(event, before, after)

    async def _deal_with_fault(self) -> None:
        """Raises an error that a call has met, unless it is a damaged file that can be restored."""
        fault, self._fault = self._fault, None
        if not isinstance(fault, DamagedFileError):
            if fault:
                raise fault
        elif fault.digest in files_needed(self.ledger.state):
            await self._restorer.restore(fault.digest)

    async def _next_step(self) -> rounds.Step | None:
        await self._deal_with_fault()
        self._looked_at = time.thread_time()
        self._apply_stop_request()
        self.ledger.follow_system_clock()
        self.ledger.follow_invites()
        attendance = self.ledger.attendance()
        if self.log.note_attendance(attendance):
            self.ledger.notify()
        return rounds.next_step(self.ledger.state, self.ledger.now(), attendance)

    def _apply_stop_request(self) -> None:
        apply_stop_request(self.ledger.folder, self.ledger.state, self.ledger.record)

    async def wait_for_collection(self) -> None:
        """Waits for clients to collect the results, or to hear of the failure."""
        ledger, start = self.ledger, self.ledger.clock.seconds()
        while awaited := self._awaited_at_the_end(ledger.clock.seconds() - start):
            self.log.note_wait(f"{listed(awaited)} to hear how the run has ended")
            await self._await_change(_POLL_SECONDS)
            await self._deal_with_fault()

    async def keep_serving(self) -> NoReturn:
        """Hands out the results until it is cancelled, or they can no longer be read."""
        while True:
            await self._deal_with_fault()
            await self.ledger.changed(within=_POLL_SECONDS)

    def _awaited_at_the_end(self, waited: float) -> list[str]:
        self._looked_at = time.thread_time()
        state, attendance = self.ledger.state, self.ledger.attendance()
        presence, timeout = self.ledger.presence, state.settings.federation.round_timeout

        def is_awaited(name: str) -> bool:
            if name in attendance.transferring and not attendance.is_revoked(name):
                return waited < MAX_COLLECTION_SECONDS + timeout
            if waited >= MAX_COLLECTION_SECONDS:
                return False
            if attendance.is_connected(name):
                return True
            is_recent = min(waited, presence.silent_for(name)) < RETURN_SECONDS
            may_return = is_recent or presence.may_not_have_noticed(name)
            return state.phase == "done" and may_return and not attendance.is_given_up(state, name)

        staying = state.clients.keys() - state.collected - presence.departed
        return [*filter(is_awaited, sorted(staying))]

    def finish(self) -> None:
        """Marks a run that is done as finished, after which it is never resumed."""
        if self.ledger.state.phase == "done" and not self.ledger.state.finished:
            self.ledger.record(events.RunFinished())

    async def _off_the_loop(self, work: Callable[[], events.Event]) -> events.Event:
        try:
            return await asyncio.to_thread(work)
        except asyncio.CancelledError:
            self._cancelled.set()
            raise
        except (DivergedError, UnmaskingError) as error:
            return failed_round(self.ledger.state, str(error))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise FedgantError(
                "The coordinator's GPU is out of memory. Use --device cpu."
            ) from None

    def _raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise FedgantError("The coordinator is stopping.")

    def _score(self, loop: asyncio.AbstractEventLoop) -> events.RunScored:
        def show(progress: Progress) -> None:
            loop.call_soon_threadsafe(self.status.show_scoring, progress)

        folder, given = self.ledger.folder, self._preparation
        scorer = Scorer(folder, given.classifier, given.test, show, self._closer.test_logits)
        return scorer.make_result(folder, self.ledger.state.settings.scoring, official=True)
