"""Scoring a run again. An earlier result is never touched."""

import itertools
import shutil
import time
import uuid
from pathlib import Path

import torch

from fedgant.common.config.settings import Settings
from fedgant.common.errors import InputError
from fedgant.common.files import rename_durably
from fedgant.common.wording import Say
from fedgant.server.concluding import Scorer
from fedgant.server.logic.events import RunScored, RunStarted
from fedgant.server.logic.state import State
from fedgant.server.report.record import pays_alike
from fedgant.server.scoring.tracking import Show
from fedgant.server.scoring.workload import is_large
from fedgant.server.startup.initial_model import rebuild_model
from fedgant.server.startup.preparation import load_test_set
from fedgant.server.storage.results_folder import ResultsFolder
from fedgant.server.storage.run_folder import RunFolder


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
