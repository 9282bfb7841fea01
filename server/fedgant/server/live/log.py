"""The coordinator's log: a line for each thing that happens, with its round and client."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import assert_never

from fedgant.common import logs
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.aggregation.masked_sum import plain_weights
from fedgant.server.live.ledger import Ledger
from fedgant.server.logic import events
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.early_stopping import watches_the_metric
from fedgant.server.logic.masking import DUTIES
from fedgant.server.logic.members import notes_on_owners
from fedgant.server.logic.outliers import oversized
from fedgant.server.logic.site_losses import losses_in
from fedgant.server.logic.state import State
from fedgant.server.logic.status import round_sites, round_status
from fedgant.server.logic.tasks import is_unscored, round_of
from fedgant.server.logic.variates import is_running_away
from fedgant.server.report.sentences import sentence

_logger = logs.get_logger(__name__)

_REFUSALS_PER_MINUTE = 20
"""The most refusals logged in a minute, so that a stranger cannot fill the disk with them."""
_REMINDER_SECONDS = 60.0


class RunLog:
    """Observes the ledger, and also logs what changes without an event."""

    def __init__(self, ledger: Ledger, echo: logging.Handler | None) -> None:
        """Sets up a log that writes each line to the run folder's log, and to `echo`."""
        self._ledger = ledger
        self._handlers = [logs.LogFile(ledger.folder.log), *([echo] if echo else [])]
        self._minute, self._refusals = 0, 0
        # Each start names the expiries again.
        self._attendance = replace(ledger.attendance(), expiries={})
        self._lost: set[str] = set()
        self._wait, self._wait_since = "", 0.0

    def write(self, client: str | None, text: str, round_number: int | None = None) -> None:
        with self.capturing(client, round_number):
            _logger.info(text)

    @contextlib.contextmanager
    def capturing(
        self, client: str | None = None, round_number: int | None = None
    ) -> Iterator[None]:
        """Sends whatever is logged within the block to this log."""
        # A closed terminal must not undo what has just been committed.
        with logs.sent_to(*self._handlers) as line, contextlib.suppress(OSError):
            line.round = len(self._ledger.state.rounds) if round_number is None else round_number
            line.client = client
            yield

    def observe(self, event: events.Event, before: State, after: State) -> None:
        text = _describe(event, before, after)
        self.write(getattr(event, "name", None), text, getattr(event, "round", None))
        if isinstance(event, events.RoundClosed):
            for name in after.rounds[-1].picked:
                if is_running_away(before, after.rounds[-1], name):
                    with self.capturing():
                        _logger.warning(
                            f"Warning: the diffs of {name} keep growing under SCAFFOLD, so its "
                            "correction starts afresh. If this recurs, lower training.lr."
                        )
        if after.rounds and not before.rounds:
            for note in notes_on_owners(after.clients, after.settings.scoring.owners):
                with self.capturing():
                    _logger.warning(f"Warning: {sentence(note)}")

    def note_refusal(self, client: str | None, text: str) -> None:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute, self._refusals = minute, 0
        self._refusals += 1
        if self._refusals <= _REFUSALS_PER_MINUTE:
            self.write(client, text)

    def note_attendance(self, now: Attendance) -> bool:
        """Logs who has come, gone, been invited or been revoked. Gives whether anything changed."""
        before, self._attendance = self._attendance, now
        if now == before:
            return False
        was, is_now = before.connected or set(), now.connected or set()
        for name in sorted(set(now.expected) - set(before.expected)):
            self.write(name, "Invited")
        for name in sorted(set(before.expected) - set(now.expected)):
            self.write(name, "Its invite is revoked")
        for name in sorted({*before.expiries, *now.expiries}):
            if before.expiries.get(name) != now.expiries.get(name):
                self._note_expiry(name, now)
        for name in sorted(was - is_now):
            self._lost.add(name)
            self.write(name, "Not connected any more")
        for name in sorted(self._lost & is_now):
            self._lost.remove(name)
            self.write(name, "Connected again")
        return True

    def _note_expiry(self, name: str, attendance: Attendance) -> None:
        expiry, is_client = attendance.expiries.get(name), name in attendance.expected
        if expiry and expiry.stage != "far" and is_client:
            with self.capturing(name):
                _logger.warning(f"Warning: {expiry.with_cost(name)}")
        elif expiry:
            self.write(name, expiry.describe(name))
        elif is_client:
            self.write(name, "Its invite no longer expires")

    def note_wait(self, reason: str) -> None:
        """Logs a reminder for each minute that the same wait goes on."""
        if reason != self._wait:
            self._wait, self._wait_since = reason, time.monotonic()
        elif time.monotonic() - self._wait_since > _REMINDER_SECONDS:
            self._wait_since = time.monotonic()
            self.write(None, f"Still waiting for {reason}")


def _describe(event: events.Event, before: State, after: State) -> str:
    match event:
        case events.RunStarted():
            return f"The coordinator has started, in the {after.phase} phase"
        case events.DeadlinesMoved(seconds=seconds):
            cause = (
                "could not serve, or its clock jumped" if seconds > 0 else "had its clock set back"
            )
            return f"The coordinator {cause}, so deadlines move by {format_duration(abs(seconds))}"
        case events.ClientJoined():
            verb = "rejoined" if event.name in before.clients and not event.afresh else "joined"
            lacks = "solo models" if after.settings.scoring.retrains else "audition"
            late = f". It has no {lacks}, so gets no score" * is_unscored(after, event.name)
            sends = f", and sends {event.choice}" if event.choice else ""
            return f"{event.name} {verb} with {counted(event.samples, 'image')}{sends}{late}"
        case events.TermsRefused():
            return f"Not joining: {event.describe()}"
        case events.SpendingDeclared(spending=spent):
            return (
                f"It spends epsilon {spent.epsilon:.4g}, with noise of {spent.noise_multiplier:g}"
            )
        case events.HistogramReceived():
            return "Histogram accepted"
        case events.SamplesReceived():
            return "Sample batch accepted"
        case events.SummaryReceived():
            return "Private summary accepted"
        case events.ClassWeightsSet():
            weights = zip(after.charter.plan.images.classes, event.weights, strict=True)
            lacking = listed(
                name for name in sorted(after.clients) if not after.clients[name].histogram
            )
            return (
                f"The class weights are {listed(f'{name} {w:.3g}' for name, w in weights)}"
                f"{lacking and f', without the class counts of {lacking}'}"
            )
        case events.DiffAccepted(diff=diff) if event.round and after.rounds[-1].masking:
            return f"Masked diff accepted: {counted(diff.size, 'byte')}"
        case (
            events.MaskingAnswered()
            | events.RosterFixed()
            | events.MaskingAdvanced()
            | events.UnmaskingDeclined()
        ):
            return _describe_masking(event, after)
        case events.DiffAccepted(diff=diff):
            return (
                f"{'Diff' if event.round else 'Audition'} accepted: {counted(diff.size, 'byte')}, "
                f"norm {diff.norm:.3g}"
                + "".join(f", loss {loss:.3g}" for loss in diff.epoch_losses[-1:])
            )
        case events.DiffRejected() | events.DiffExcluded():
            return f"The diff was rejected, because {event.reason}"
        case events.PushIgnored():
            return f"A push was ignored, because {event.reason}"
        case events.RoundOpened():
            return f"Round opened for {listed(event.picked)}"
        case events.StandInsPicked():
            return (
                f"The quorum is out of reach, so the round is also open to {listed(event.picked)}"
            )
        case events.RoundSealed():
            round_ = after.rounds[-1]
            missing = [name for name in round_.picked if name not in round_.diffs]
            without = f", without {listed(missing)}" if missing else ""
            large = oversized(after, round_)
            kept = f". Far larger than the others, and kept: {listed(large)}" if large else ""
            return f"Aggregating {counted(len(round_.diffs), 'diff')}{without}{kept}"
        case events.EvaluationOpened():
            model = (
                f"the final model, of round {after.kept_round}," if event.final else "the new model"
            )
            return f"The clients are to test {model} on their held-out images"
        case events.SumsReceived():
            model = "Test" if event.round else "Test of the audition"
            return f"{model} {'accepted' if event.sums else 'rejected'}"
        case events.EvaluationClosed() if after.final_tests:
            return f"The final model was tested by {counted(len(after.final_tests.sums), 'client')}"
        case events.EvaluationClosed() | events.RoundClosed():
            return _describe_round(after, is_tested=isinstance(event, events.EvaluationClosed))
        case events.SoloReceived():
            return f"Solo model accepted for fold {event.fold + 1}"
        case events.SoloRejected():
            return f"The solo model was rejected, because {event.reason}"
        case events.RetrainingOpened():
            return "The rounds are over, and the model is written. Retraining coalitions"
        case events.BundleOpened():
            models = counted(len(event.coalitions), "model")
            return (
                f"A bundle of {models} opened in fold {event.fold + 1}, for {listed(event.clients)}"
            )
        case events.BundleAnswered():
            is_training = before.open_bundle and before.open_bundle.is_training
            outcome = "accepted" if event.file else f"rejected, because {event.reason}"
            return f"{'Diffs' if is_training else 'Report'} for the bundle {outcome}"
        case events.BundleAveraged() | events.BundleClosed():
            return _describe_bundle_step(before, after)
        case events.BundleDropped():
            return f"A file of bundle {event.number} is damaged, so it is trained again"
        case events.RetrainingEnded():
            return f"{'Told to stop: the' if event.is_cut_short else 'The'} retraining is over"
        case events.SettingsAmended() | events.ClientRevoked() | events.ClientReadmitted():
            return f"Amended: the operator has {after.amendments[-1].what}"
        case events.RunStopped(cause="patience"):
            why = (
                "metric has ceased to rise"
                if watches_the_metric(after)
                else "loss has ceased to fall"
            )
            return f"The {why}: the run ends with round {event.last_round}"
        case events.RunStopped():
            return f"Told to stop: the run ends with round {event.last_round}"
        case events.RunScored():
            return "The results are written"
        case events.ResultsCollected():
            return "Has collected the results"
        case events.RunFinished():
            return "The run is finished"
        case events.RunFailed():
            return f"The run has failed. {event.reason}"
    assert_never(event)


def _describe_round(state: State, is_tested: bool) -> str:
    round_, metric = round_status(state, state.rounds[-1]), state.settings.evaluation.metric
    if is_tested:
        return round_.held_out_summary(state.total_rounds, metric)
    sites = round_sites(round_, losses_in(state, state.rounds[-1]))
    return round_.summary(state.total_rounds, metric, sites)


def _describe_masking(event: events.MaskingEvent, after: State) -> str:
    round_ = after.rounds[-1]
    assert round_.masking
    stage = round_.masking.stage
    match event:
        case events.MaskingAnswered():
            return f"{'Shares for unmasking' if stage == 'unmasking' else stage.title()} accepted"
        case events.UnmaskingDeclined():
            return f"Its diff counts, but it does not help to unmask, because {event.reason}"
        case events.RosterFixed(weights=weights):
            plain = plain_weights(after, [*weights])
            capped = listed(name for name in weights if weights[name] < plain[name])
            less = capped and f". So that no diff stands out of the sum, it weighs {capped} less"
            return f"The roster is {listed(weights)}, and its threshold is {event.threshold}{less}"
    return f"Asking {listed(filter(round_.awaits, round_.picked))} to {DUTIES[stage]}"


def _describe_bundle_step(before: State, after: State) -> str:
    was = before.open_bundle
    assert was
    assert after.retraining
    now = after.retraining.bundles[-1]
    text = f"round {round_of(before, was)} is averaged" if now.is_open else "its tests are in"
    if missed := sorted(now.missed - was.missed):
        text += f", without {listed(missed)}"
    if lost := len(was.slots) - len(now.slots):
        text += f". It goes on without {counted(lost, 'coalition')}"
    return f"Bundle {now.number}: {text}"
