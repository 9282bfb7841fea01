"""Ending a run before its last round: for the operator, or because it has ceased to improve."""

import math
from collections.abc import Sequence

from fedgant.common.metrics import LOSS
from fedgant.server.logic.events import RetrainingEnded, RunFailed, RunStopped
from fedgant.server.logic.state import State


def early_stop(state: State, at_once: bool = False) -> RunStopped | RetrainingEnded | None:
    """The event that `fedgant stop` causes now. None if it changes nothing, or leaves no round."""
    last_round = state.rounds_done if state.failure or at_once else len(state.rounds)
    retraining = state.retraining if state.retraining and not state.retraining.is_over else None
    if at_once and retraining and retraining.tested:
        return RetrainingEnded(is_cut_short=True)
    if (state.open_tests or retraining) and not state.is_hurried:
        return RunStopped(last_round=last_round)
    if not last_round or last_round == state.stopped_after or state.phase in ("scoring", "done"):
        return None
    return RunStopped(last_round=last_round)


def failed_round(state: State, reason: str) -> RunStopped | RunFailed:
    """The event for a failed round: the run fails or, if it was to stop anyway, ends without it."""
    if state.stopped_after and state.rounds_done:
        return RunStopped(last_round=state.rounds_done)
    return RunFailed(reason=reason)


def has_stopped_improving(state: State) -> bool:
    """Whether `federation.patience` rounds have passed with no new best."""
    federation = state.settings.federation
    if not federation.patience:
        return False
    if watches_the_metric(state):
        falls = [-value for value in state.judged_values().values()]
        return rounds_since_lowest(falls, federation.min_improvement) >= federation.patience
    losses = [
        r.evaluation[LOSS.name] if r.evaluation else state.train_loss(r) for r in state.rounds
    ]
    # A private run has no training loss, and the noise may have swamped every round's test.
    if state.settings.privacy.epsilon and not any(r.evaluation for r in state.rounds):
        return False
    return rounds_since_lowest(losses, federation.min_improvement) >= federation.patience


def watches_the_metric(state: State) -> bool:
    """Whether patience goes by the metric. With no images to measure that on, it has the loss."""
    return state.settings.evaluation.stop_on == "metric" and bool(state.judged_values())


def rounds_since_lowest(losses: Sequence[float | None], min_improvement: float) -> int:
    lowest, since = math.inf, 0
    for loss in losses:
        since += 1
        if loss is not None and loss < lowest - min_improvement:
            lowest, since = loss, 0
    return since
