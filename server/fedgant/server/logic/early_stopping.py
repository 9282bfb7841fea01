"""Early stopping: whether the loss has ceased to fall."""

import math
from collections.abc import Sequence

from fedgant.server.logic.state import State


def has_run_out(state: State) -> bool:
    """Between rounds."""
    federation = state.settings.federation
    if not federation.patience:
        return False
    losses = [r.evaluation.loss if r.evaluation else state.train_loss(r) for r in state.rounds]
    return rounds_since_lowest(losses, federation.min_improvement) >= federation.patience


def rounds_since_lowest(losses: Sequence[float | None], min_improvement: float) -> int:
    lowest, since = math.inf, 0
    for loss in losses:
        since += 1
        if loss is not None and loss < lowest - min_improvement:
            lowest, since = loss, 0
    return since
