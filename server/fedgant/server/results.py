"""From a run whose rounds are over to a result: evaluate, score, report, write.

The coordinator makes the first result. `fedgant score` adds more, and touches no earlier one.
"""

import itertools
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

from fedgant.common import logs
from fedgant.common.config.settings import ScoringSettings, Settings
from fedgant.common.data.images import Images
from fedgant.common.documents.evaluation import Evaluation as ModelEvaluation
from fedgant.common.documents.report import Report
from fedgant.common.errors import FedgantError, InputError, is_disk_full, is_out_of_memory
from fedgant.common.evaluation.sums import Sums
from fedgant.common.files import rename_durably
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.state_dicts import load_weights
from fedgant.server.access.signing import refuse_second_report, run_fingerprint, sign_report
from fedgant.server.evaluation.final import final_evaluation
from fedgant.server.logic.events import RunScored, RunStarted
from fedgant.server.logic.retraining import is_unfinished
from fedgant.server.logic.rounds import is_final_evaluation_due
from fedgant.server.logic.state import State
from fedgant.server.logic.transitions import replay
from fedgant.server.presentation.files import present_or_warn
from fedgant.server.report.build import build_report, scored_event
from fedgant.server.report.files import (
    encode_evidence,
    hashes_of,
    shared_sha256,
    write_model,
    write_result,
)
from fedgant.server.report.hidden_counts import members_record
from fedgant.server.report.record import RunRecord, make_record, pays_alike, read_record
from fedgant.server.scoring.bundle_reports import Reports, stored_reports, values_on_generated
from fedgant.server.scoring.evaluate import evaluate
from fedgant.server.scoring.inputs import Show, client_files
from fedgant.server.scoring.measurements import Evaluation
from fedgant.server.scoring.methods import METHODS
from fedgant.server.scoring.score import Scores
from fedgant.server.startup.initial_model import rebuild_model
from fedgant.server.startup.preparation import load_test_set
from fedgant.server.storage.folders import ResultsFolder, RunFolder

_logger = logs.get_logger(__name__)


@dataclass(frozen=True)
class Scorer:
    """Makes results of one run."""

    run: RunFolder
    classifier: Classifier
    test: Images | None
    """Real test images, for the model's figures and the cross-check."""
    show: Show
    test_logits: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Those that are known already, by the model's hash."""

    def make_result(
        self, target: ResultsFolder, scoring: ScoringSettings, official: bool
    ) -> RunScored:
        # Only the first result is signed, and only once the store has it.
        key = run_fingerprint(self.run) if target.path == self.run.path else None
        with _explaining_failure(self.run):
            charter, history = self.run.store.read()
            state = replay(charter, history)
            # First, so that a failure in scoring still leaves the model to hand.
            write_model(target, self.run.blobs, state)

            evaluation = self._evaluate(state, scoring)
            logits, findings = (
                (evaluation.logits, evaluation.findings) if evaluation else (None, None)
            )
            figures = self._figures(state)
            reports, generated = stored_reports(state, self.run.blobs), {}
            if evaluation and scoring.retrains:
                test_set = evaluation.images, evaluation.logits.asked
                generated = values_on_generated(
                    state, self.run.blobs, self.classifier, *test_set, self.show
                )
            shared = shared_sha256(self.run.blobs, state)
            record = make_record(
                charter, history, scoring, official, findings, figures, generated, shared
            )
            scores = record.score(logits, reports)
            if not state.settings.privacy.show_class_counts:
                target.whole.report.parent.mkdir(mode=0o700, exist_ok=True)
                _write(target.whole, record, scores, evaluation, reports)
                record, evaluation, reports = members_record(record, scores), None, {}
                scores = record.score(None, reports)
            report, report_sha256 = _write(target, record, scores, evaluation, reports)
        present_or_warn(target, report, report_sha256, state, key)
        return scored_event(report, scoring.enabled)

    def _figures(self, state: State) -> ModelEvaluation | None:
        """How good the model is. Scoring again does not change that, so it keeps the first."""
        if state.scores:
            with suppress(FedgantError, FileNotFoundError):
                is_whole = state.settings.privacy.show_class_counts
                return read_record((self.run if is_whole else self.run.whole).record).evaluation
            return None
        sums = None
        if test := self.test:
            if (logits := self.test_logits.get(state.final_model)) is None:
                weights = load_file(self.run.blobs.checked(state.final_model))
                load_weights(self.classifier.model, weights)
                logits = self.classifier.predict(test.x)
            sums = Sums.of(logits, test.y, test.groups)
        return final_evaluation(state, self.run.blobs, sums)

    def _evaluate(self, state: State, scoring: ScoringSettings) -> Evaluation | None:
        """Runs the models on a generated test set. Returns None if no client has auditioned."""
        blobs, charter = self.run.blobs, state.charter
        if not (sent := client_files(state, blobs)):
            return None
        initial, joint = (
            load_file(blobs.checked(f)) for f in (charter.initial_model, state.final_model)
        )
        test = self.test if scoring.cross_check else None
        return evaluate(
            self.classifier, initial, joint, sent, scoring, charter.plan.seed, test, self.show
        )


def _write(
    target: ResultsFolder,
    record: RunRecord,
    scores: Scores,
    evaluation: Evaluation | None,
    reports: Reports,
) -> tuple[Report, str]:
    """Gives the report and its hash."""
    evidence = encode_evidence(target, record, evaluation, reports)
    logits = evaluation.logits if evaluation else None
    report = build_report(record, logits, scores, hashes_of(target, record, evidence))
    return report, write_result(target, evidence, report)


@contextmanager
def _explaining_failure(run: RunFolder) -> Iterator[None]:
    try:
        yield
    # The user's own model runs here, and may raise anything.
    except Exception as error:
        if isinstance(error, FedgantError) or is_disk_full(error):
            raise
        is_full = is_out_of_memory(error)
        cause = "the GPU is out of memory" if is_full else f"{type(error).__name__}: {error}"
        raise FedgantError(
            f"Scoring failed ({cause}). Nothing is lost, and this tries again: fedgant score "
            f"{run.path}{' --device cpu' if is_full else ''}"
        ) from None


def scorable_state(run: RunFolder) -> State:
    if not run.holds_run:
        raise InputError(
            f"There is no run in {run.path}. Give the folder that the coordinator wrote to; an "
            "export lacks the models that scoring needs."
        )
    state = run.store.load()
    if not state.settings.scoring.enabled:
        raise InputError("This run has scoring.evidence: none, so it has nothing to score by.")
    _refuse_if_purged(run)
    if state.rounds_done < (rounds := state.total_rounds):
        raise InputError(
            f"The run in {run.path} has finished {state.rounds_done} of its {rounds} rounds. "
            "Resume it with the command that started it, or end it early with `fedgant stop`."
        )
    if is_unfinished(state):
        raise InputError(
            f"The run in {run.path} is scored by retraining, which needs its clients and has not "
            "ended. Resume it with the command that started it. If some models are tested, "
            "`fedgant stop --now` ends the retraining with those instead."
        )
    return state


def _refuse_if_purged(run: RunFolder) -> None:
    if run.is_purged:
        raise InputError(
            f"{run.path} has been purged of the clients' files, so it cannot be scored again. Its "
            "results stand. Only a copy of the folder from before the purge can be scored."
        )


def rescore(
    run: RunFolder,
    settings: Settings,
    model: str,
    device: torch.device,
    show: Show,
) -> tuple[Path, RunScored]:
    """Scores a run again, and gives where the result is.

    The first official result goes into the run folder itself, and any other below it.
    """
    state, scoring = run.store.load(), settings.scoring
    images = state.charter.plan.images
    classifier = rebuild_model(model, images, run.blobs.checked(state.final_model), device)
    test = load_test_set(settings, images) if scoring.cross_check else None
    if not (test or state.scores):
        test = _test_set_if_at_hand(settings, images)
    scorer = Scorer(run, classifier, test, show)
    is_as_agreed = pays_alike(scoring, state.settings.scoring)
    if is_as_agreed and not state.scores:
        return run.path, _make_first_result(run, scorer, settings)
    draft = ResultsFolder(run.rescored / f"{uuid.uuid4().hex}.partial")
    draft.path.mkdir(parents=True)
    try:
        official = is_as_agreed and _was_scored_as_now(run, state)
        scored = scorer.make_result(draft, scoring, official)
        # A purge that began meanwhile would miss this result's images.
        _refuse_if_purged(run)
        target = next(p for n in itertools.count(1) if not (p := run.rescored / str(n)).exists())
        rename_durably(draft.path, target)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return target, scored


def _test_set_if_at_hand(settings: Settings, images: ImageSpec) -> Images | None:
    try:
        return load_test_set(settings, images)
    except InputError as error:
        _logger.warning(f"Warning: the report will lack the figures on the test set. {error}")
        return None


def _was_scored_as_now(run: RunFolder, state: State) -> bool:
    """Whether the run's first result was scored as the current method would score it.

    With no record to say so, as in format 1, it was not.
    """
    try:
        method = METHODS[read_record(run.record).method]
    except (FedgantError, FileNotFoundError):
        return False
    return method.is_current_for(state.charter.plan.images.shape)


def _make_first_result(run: RunFolder, scorer: Scorer, settings: Settings) -> RunScored:
    if run.is_in_use():
        raise InputError(f"A coordinator is still scoring the run in {run.path}. Let it finish.")
    with run.claimed():
        if (state := run.store.load()).scores:
            return state.scores
        refuse_second_report(run, state)
        if state.open_tests or is_final_evaluation_due(state):
            _logger.warning(
                "Warning: the clients have not all tested the final model, and this result will "
                "lack those tests for good. To wait for them, press Ctrl-C and resume the run with "
                "the command that started it."
            )
        run.blobs.drop_uploads()
        run.store.append(RunStarted(at=time.time()))
        scored = scorer.make_result(run, settings.scoring, official=True)
        run.store.append(scored)
        sign_report(run, run.store.load())
    return scored
