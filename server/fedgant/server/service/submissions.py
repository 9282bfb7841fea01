"""Taking in what clients send: diffs, histograms, sample batches, summaries, sums and reports."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

from safetensors.torch import load_file

from fedgant.common.evaluation.sums import MAX_SUMS_BYTES
from fedgant.common.privacy.summary import summary_layout
from fedgant.common.tensors import state_dicts
from fedgant.common.tensors.layout import Layout, UnusableError
from fedgant.common.text import printable
from fedgant.common.wire.chunks import DamagedTransferError
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic import events
from fedgant.server.logic.events import AUDITION
from fedgant.server.logic.tasks import (
    ACCEPTED,
    DUPLICATE,
    Task,
    Verdict,
    is_unanswered,
    screen_diff,
    screen_evidence,
    screen_histogram,
    screen_retraining,
    screen_sums,
)
from fedgant.server.scoring.bundle_reports import decode_report, most_report_bytes
from fedgant.server.service import validation
from fedgant.server.service.uploads import CutUploadError, Upload, Uploads
from fedgant.server.storage.blobs import DamagedFileError, Incoming

_WORDS = {"DUPLICATE": "a duplicate", "STALE": "stale", "REJECTED": "rejected"}


@dataclass(frozen=True)
class Push:
    """A diff that a client is sending, with what it says about it."""

    round: int
    base_model: str
    epoch_losses: tuple[float, ...]
    base_accuracy: float
    upload: Upload


class Submissions:
    """Checks what clients send, records what counts, and gives a verdict on each.

    An upload is screened before it is read and after each wait, since the run moves on.
    """

    def __init__(
        self, ledger: Ledger, uploads: Uploads, diff_layout: Layout, masked_layout: Layout
    ) -> None:
        self._ledger = ledger
        self._blobs = blobs = ledger.folder.blobs
        self._plan = ledger.state.charter.plan
        self._diff_layout = diff_layout
        self._masked_layout = masked_layout
        self._uploads = uploads
        self._measuring = asyncio.Lock()
        """Lets one diff be measured at a time, since all of it is then in memory."""
        self._norm_of = functools.lru_cache(1)(
            lambda model: state_dicts.norm(load_file(blobs.checked(model)))
        )

    async def push_diff(self, name: str, push: Push) -> Verdict:
        verdict = await self._judge(name, push.round, "diff", self._take_diff(name, push))
        # An accepted diff, like a repeated one, has its answer on record by now.
        if is_unanswered(self._ledger.state, name, push.round):
            rejection = events.DiffRejected(name=name, round=push.round, reason=verdict.reason)
            self._ledger.record(rejection)
        else:
            self._note(name, push.round, "diff", verdict)
        return verdict

    async def _take_diff(self, name: str, push: Push) -> Verdict:
        is_masked = self._plan.privacy.secure_aggregation and push.round != AUDITION
        layout = self._masked_layout if is_masked else self._diff_layout

        def screen() -> Verdict | None:
            return screen_diff(self._ledger.state, name, push.round, push.base_model)

        def measure(file: Incoming) -> tuple[float, float | None]:
            file.end()
            if is_masked:
                layout.read(file.path)
                return 0, None
            norm = validation.check_diff(file.path, layout)
            try:
                return norm, self._norm_of(push.base_model)
            except (DamagedFileError, FileNotFoundError):
                if push.base_model == self._ledger.state.model:
                    raise
                # The round has closed meanwhile, which the second screening finds.
                return norm, None

        def store(file: Incoming) -> None:
            # Last, since a diff that is refused need not reach the disk.
            file.sync()
            self._blobs.keep(file)

        async def judge(file: Incoming) -> Verdict:
            async with self._measuring:
                norm, base_norm = await asyncio.to_thread(measure, file)
            if verdict := screen():
                return verdict
            # If the run moves on meanwhile, the file is pruned with the round's others.
            await asyncio.to_thread(store, file)
            if verdict := screen():
                return verdict
            diff = events.Diff(
                file=file.digest,
                size=file.size,
                norm=norm,
                epoch_losses=push.epoch_losses if has_figures else (),
                base_accuracy=push.base_accuracy if has_figures else None,
                base_norm=base_norm,
            )
            self._ledger.record(events.DiffAccepted(name=name, round=push.round, diff=diff))
            return ACCEPTED

        if verdict := screen():
            return verdict
        if has_figures := not (self._plan.privacy.epsilon or is_masked):
            validation.check_metrics(push.epoch_losses, push.base_accuracy)
        else:
            validation.check_not_withheld(push.upload.size)
        layout.check_size(push.upload.size)
        return await self._uploads.take(name, "diff", push.upload, judge, reuse=True)

    async def declare_spending(self, name: str, figures: Mapping[str, object]) -> Verdict:
        async def take() -> Verdict:
            spending = await asyncio.to_thread(
                validation.check_spending, figures, self._plan.privacy
            )
            state = self._ledger.state
            if held := state.clients[name].spending:
                is_same = held.steps == spending.steps
                return DUPLICATE if is_same else Verdict("REJECTED", "it has declared another")
            if state.scores:
                return Verdict("STALE", "the run is done")
            self._ledger.record(events.SpendingDeclared(name=name, spending=spending))
            return ACCEPTED

        return await self._judge_evidence(name, "privacy budget", take())

    async def submit_histogram(self, name: str, counts: Sequence[int]) -> Verdict:
        async def take() -> Verdict:
            state = self._ledger.state
            if verdict := screen_histogram(state, name):
                return verdict
            samples = None if self._plan.privacy.epsilon else state.clients[name].samples
            validation.check_histogram(counts, self._plan.images, samples)
            self._ledger.record(events.HistogramReceived(name=name, counts=tuple(counts)))
            return ACCEPTED

        return await self._judge_evidence(name, "histogram", take())

    async def submit_samples(
        self, name: str, upload: Upload, groups: Sequence[int] = ()
    ) -> Verdict:
        state = self._ledger.state
        size = state.plan_of(name).sample_batch_size(state.clients[name].samples)
        layout = Layout.of_sample_batch(size, self._plan.images)

        def check(file: Incoming) -> events.Event:
            validation.check_sample_batch(file.path, size, self._plan.images, groups)
            return events.SamplesReceived(name=name, file=file.digest, class_groups=tuple(groups))

        taking = self._take_evidence(name, "samples", upload, layout, check)
        return await self._judge_evidence(name, "sample batch", taking)

    async def submit_summary(self, name: str, upload: Upload) -> Verdict:
        layout = summary_layout(self._plan.images)
        samples = self._ledger.state.clients[name].samples
        epsilon = self._ledger.state.settings.scoring.epsilon

        def check(file: Incoming) -> events.Event:
            histogram = validation.check_summary(file.path, layout, epsilon, samples)
            return events.SummaryReceived(name=name, file=file.digest, histogram=histogram)

        taking = self._take_evidence(name, "private", upload, layout, check)
        return await self._judge_evidence(name, "summary", taking)

    async def submit_sums(
        self, name: str, number: int, is_final: bool, gain: Sequence[float], upload: Upload
    ) -> Verdict:
        metric = self._ledger.state.settings.evaluation.metric

        def screen() -> Verdict | None:
            return screen_sums(self._ledger.state, name, number, is_final)

        def check(file: Incoming) -> events.Event:
            value = validation.check_sums(file.path, self._plan, metric)
            interval = validation.check_gain(gain) if is_final else None
            sums = events.StoredSums(file=file.digest, value=value, gain_interval=interval)
            return events.SumsReceived(name=name, round=number, sums=sums)

        check_size = functools.partial(validation.check_size, most=MAX_SUMS_BYTES)
        taking = self._take_file(name, "sums", upload, screen, check_size, check)
        verdict = await self._judge(name, number, "test", taking)
        if verdict.outcome != "DUPLICATE":
            self._note(name, number, "test", verdict)
        # The evaluation need not wait for a client whose answer is unusable.
        if number != AUDITION and not screen():
            self._ledger.record(events.SumsReceived(name=name, round=number, sums=None))
        return verdict

    async def submit_retraining(self, name: str, task: Task, upload: Upload) -> Verdict:
        def screen() -> Verdict | None:
            return screen_retraining(self._ledger.state, name, task)

        def layout() -> Layout:
            return self._diff_layout.in_slots(task.slots) if task.slots else self._diff_layout

        def check_size(size: int) -> None:
            if self._plan.privacy.epsilon:
                validation.check_not_withheld(size)
            if task.kind == "TEST":
                validation.check_size(size, most_report_bytes(self._ledger.state, len(task.slots)))
            else:
                layout().check_size(size)

        def check(file: Incoming) -> events.Event:
            if task.kind == "SOLO":
                validation.check_diff(file.path, layout())
                return events.SoloReceived(name=name, fold=task.fold, file=file.digest)
            if task.kind == "TEST":
                decode_report(self._ledger.state, file.path.read_bytes(), len(task.slots))
            else:
                # Values that are not finite cost only their own coalition, when it is averaged.
                layout().read(file.path)
            return events.BundleAnswered(name=name, file=file.digest)

        number = len(self._ledger.state.rounds)
        taking = self._take_file(name, "retraining", upload, screen, check_size, check)
        verdict = await self._judge(name, number, "part of the retraining", taking)
        is_awaited = not screen()
        if is_awaited and task.kind == "SOLO":
            self._ledger.record(events.SoloRejected(name=name, reason=verdict.reason))
        elif verdict.outcome != "DUPLICATE":
            self._note(name, number, "part of the retraining", verdict)
            if is_awaited:
                self._ledger.record(
                    events.BundleAnswered(name=name, file=None, reason=verdict.reason)
                )
        return verdict

    async def _take_evidence(
        self,
        name: str,
        kind: str,
        upload: Upload,
        layout: Layout,
        check: Callable[[Incoming], events.Event],
    ) -> Verdict:
        def screen() -> Verdict | None:
            state = self._ledger.state
            return screen_evidence(state, name, state.clients[name].evidence is not None, kind)

        return await self._take_file(name, kind, upload, screen, layout.check_size, check)

    async def _take_file(
        self,
        name: str,
        kind: str,
        upload: Upload,
        screen: Callable[[], Verdict | None],
        check_size: Callable[[int], None],
        check: Callable[[Incoming], events.Event],
    ) -> Verdict:
        async def judge(file: Incoming) -> Verdict:
            await asyncio.to_thread(file.sync)
            received = await asyncio.to_thread(check, file)
            if verdict := screen():
                return verdict
            self._blobs.keep(file)
            self._ledger.record(received)
            return ACCEPTED

        if verdict := screen():
            return verdict
        check_size(upload.size)
        return await self._uploads.take(name, kind, upload, judge)

    async def _judge_evidence(self, name: str, subject: str, taking: Awaitable[Verdict]) -> Verdict:
        verdict = await self._judge(name, AUDITION, subject, taking)
        # A restarted client sends all its evidence again, which is no fault.
        if verdict.outcome != "DUPLICATE":
            self._note(name, AUDITION, subject, verdict)
        return verdict

    async def _judge(
        self, name: str, number: int, subject: str, taking: Awaitable[Verdict]
    ) -> Verdict:
        try:
            return await taking
        except UnusableError as problem:
            return Verdict("REJECTED", printable(str(problem)))
        except DamagedTransferError as damage:
            if not isinstance(damage, CutUploadError):
                self._ignore(name, number, f"damaged {subject}", f"its {subject} {damage.clause}")
            raise

    def _note(self, name: str, number: int, subject: str, verdict: Verdict) -> None:
        if verdict.outcome != "ACCEPTED":
            fault = f"{verdict.outcome.lower()} {subject}"
            reason = verdict.reason or "the first one stands"
            self._ignore(
                name, number, fault, f"its {subject} was {_WORDS[verdict.outcome]}: {reason}"
            )

    def _ignore(self, name: str, number: int, fault: str, reason: str) -> None:
        """Records that a push was ignored.

        It does so once for each client, round and fault, so that a client cannot fill the store.
        """
        state = self._ledger.state
        number = min(number, len(state.rounds))
        is_under_way = (
            state.phase in ("joining", "training") or state.open_tests or state.open_bundle
        )
        if (name, number, fault) not in state.ignored and is_under_way:
            ignored = events.PushIgnored(name=name, round=number, fault=fault, reason=reason)
            self._ledger.record(ignored)
