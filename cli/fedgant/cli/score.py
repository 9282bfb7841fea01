"""`fedgant score`."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch

from fedgant.cli.hosting.jobs import coordinator_threads
from fedgant.cli.output.outcome import (
    print_advice,
    print_model_warnings,
    print_scores,
    report_if_readable,
)
from fedgant.cli.output.progress import ProgressDisplay
from fedgant.cli.output.terminal import say
from fedgant.common.config.loader import revise_scoring
from fedgant.common.documents.status import Progress
from fedgant.common.models.devices import choose_device
from fedgant.server.logic.events import RunScored
from fedgant.server.logic.status import run_status
from fedgant.server.results import rescore, scorable_state
from fedgant.server.storage.folders import RunFolder


def score_again(path: Path, assignments: Sequence[str], model: str | None, device: str) -> None:
    run = RunFolder(path)
    state = scorable_state(run)
    settings = revise_scoring(state.settings, assignments)
    torch.set_num_threads(coordinator_threads(settings))
    status = run_status(state, time.time())
    with ProgressDisplay() as display:

        def show(progress: Progress) -> None:
            changes = {"phase": "scoring", "progress": progress, "waiting_for": "the scores"}
            past = dict.fromkeys(("clients", "rounds", "round_sites", "amendments"), ())
            display.show(status.model_copy(update=changes | past))

        where, scored = rescore(run, settings, model or settings.model, choose_device(device), show)
    print_model_warnings(scored.warnings)
    terms = {"method": settings.scoring.method, "currency": settings.scoring.currency}
    print_scores(
        status.clients, scored.contributions, scored.notes, status.model_copy(update=terms)
    )
    print_advice(report_if_readable(where))
    if state.scores:
        say(compare_with_first(state.scores, scored))
        say(f"The first result stays in {path}.")
    say(f"This result is in {where}", "bold")


def compare_with_first(first: RunScored, second: RunScored) -> str:
    before = {entry.name: entry.share or 0 for entry in first.contributions}
    moved = max(abs((e.share or 0) - before.get(e.name, 0)) for e in second.contributions)
    if not moved:
        return "The shares are the same as in the first result."
    return f"A share differs from the first result's by up to {100 * moved:.2f} points."
