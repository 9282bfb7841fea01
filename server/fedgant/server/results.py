"""Scoring a run whose rounds are over, and writing the result. The coordinator's last job."""

import itertools
import shutil
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from fedgant.common.config.data import is_large
from fedgant.common.config.settings import ScoringSettings, Settings
from fedgant.common.data.images import Images
from fedgant.common.errors import FedgantError, InputError, is_disk_full
from fedgant.common.files import rename_durably
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import is_out_of_memory
from fedgant.common.text import Say
from fedgant.server.logic.events import RunScored, RunStarted
from fedgant.server.logic.state import State, replay
from fedgant.server.presentation.files import present_or_warn
from fedgant.server.report.build import as_event
from fedgant.server.report.files import write_model, write_results
from fedgant.server.report.record import make_record, pays_alike
from fedgant.server.scoring.evaluate import Show, client_files, examine
from fedgant.server.startup.initial_model import rebuild_model
from fedgant.server.startup.preparation import load_test_set
from fedgant.server.storage.folders import ResultsFolder, RunFolder


@dataclass(frozen=True)
class Scorer:
    run: RunFolder
    classifier: Classifier
    test: Images | None
    show: Show

    def score_into(
        self, target: ResultsFolder, scoring: ScoringSettings, official: bool
    ) -> RunScored:
        try:
            report = self._write(target, scoring, official)
        # The user's own model runs here, and may raise anything.
        except Exception as error:
            if isinstance(error, FedgantError) or is_disk_full(error):
                raise
            is_full = is_out_of_memory(error)
            cause = "the GPU is out of memory" if is_full else f"{type(error).__name__}: {error}"
            raise FedgantError(
                f"Scoring failed ({cause}). Nothing is lost, and this tries again: fedgant score "
                f"{self.run.path}{' --device cpu' if is_full else ''}"
            ) from None
        present_or_warn(target)
        return as_event(report, scoring)

    def _write(
        self, target: ResultsFolder, scoring: ScoringSettings, official: bool
    ) -> Mapping[str, Any]:
        charter, history = self.run.store.read()
        state, blobs = replay(charter, history), self.run.blobs
        # First, so that a failure in scoring still leaves the model to hand.
        write_model(target, blobs, state)
        examination = None
        if submissions := client_files(state, blobs):
            initial, joint = (
                load_file(blobs.path(f)) for f in (charter.initial_model, state.model)
            )
            test = self.test if scoring.cross_check else None
            examination = examine(
                self.classifier,
                initial,
                joint,
                submissions,
                scoring,
                charter.plan.seed,
                test,
                self.show,
            )
        findings = examination.findings if examination else None
        record = make_record(charter, history, scoring, official, findings)
        return write_results(target, record, examination)


def scorable_state(run: RunFolder) -> State:
    if not run.holds_run:
        raise InputError(
            f"There is no run in {run.path}. Give the folder that the coordinator wrote to; an "
            "export lacks the models that scoring needs."
        )
    state = run.store.load()
    if not state.settings.scoring.enabled:
        raise InputError("This run has scoring.evidence: none, so it has nothing to score by.")
    if state.rounds_done < (rounds := state.total_rounds):
        raise InputError(
            f"The run in {run.path} has finished {state.rounds_done} of its {rounds} rounds. "
            "Resume it with the command that started it, or end it early with `fedgant stop`."
        )
    return state


def rescore(
    run: RunFolder,
    settings: Settings,
    model: str,
    device: torch.device,
    say: Say,
    show: Show,
) -> tuple[Path, RunScored]:
    """The first official result goes into the run folder itself, and any other below it."""
    state, scoring = run.store.load(), settings.scoring
    images = state.charter.plan.images
    classifier = rebuild_model(model, images, run.blobs.path(state.model), device)
    test = load_test_set(settings, images, say) if scoring.cross_check else None
    scorer = Scorer(run, classifier, test, show)
    is_as_agreed = pays_alike(scoring, state.settings.scoring)
    if is_as_agreed and not state.scores:
        return run.path, _conclude(run, scorer, settings)
    draft = ResultsFolder(run.rescored / f"{uuid.uuid4().hex}.partial")
    draft.path.mkdir(parents=True)
    try:
        official = is_as_agreed and _was_scored_as_now(run, state)
        scored = scorer.score_into(draft, scoring, official)
        target = next(p for n in itertools.count(1) if not (p := run.rescored / str(n)).exists())
        rename_durably(draft.path, target)
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return target, scored


def _was_scored_as_now(run: RunFolder, state: State) -> bool:
    """Format 1, which kept no record, had another method. So had large images until format 5."""
    is_older = state.charter.frozen is None
    return run.record.exists() and not (is_older and is_large(state.charter.plan.images.shape))


def _conclude(run: RunFolder, scorer: Scorer, settings: Settings) -> RunScored:
    if run.is_in_use():
        raise InputError(f"A coordinator is still scoring the run in {run.path}. Let it finish.")
    with run.claimed():
        if scored := run.store.load().scores:
            return scored
        run.store.append(RunStarted(at=time.time()))
        scored = scorer.score_into(run, settings.scoring, official=True)
        run.store.append(scored)
    return scored
