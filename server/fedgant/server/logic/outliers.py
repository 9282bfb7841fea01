"""Finding a diff that is finite, but so large that it would wreck the model."""

import math
from statistics import median_high, median_low

from fedgant.server.logic.events import Diff, DiffExcluded
from fedgant.server.logic.state import Round, State

_MAX_ALLOWANCE = 5
"""In model norms. Counts and epochs are the client's own word, so they buy only so much."""


def find_enormous(state: State, round_: Round) -> DiffExcluded | None:
    """Looks at the largest diffs first, so the order of arrival decides nothing."""
    ratio = state.settings.federation.max_norm_ratio
    for name in sorted(round_.diffs, key=lambda name: (-round_.diffs[name].norm, name)):
        diff = round_.diffs[name]
        if not ratio or diff.base_norm is None:
            continue
        if peers := _peers(state, round_, name):
            usual, subject = median_high(peer.norm for _, peer in peers), "the other diffs'"
            more_work = _work(state, name, diff) / median_low(_work(state, *peer) for peer in peers)
            # Honest training on far more images moves a model by about its own size.
            allowance = diff.base_norm * min(math.sqrt(max(more_work, 1)), _MAX_ALLOWANCE)
        else:
            usual, subject, allowance = diff.base_norm, "the model's", 0
        if usual and diff.norm > max(ratio * usual, allowance):
            reason = (
                f"it is enormous: its norm is {diff.norm:.3g}, and {subject} is {usual:.3g}; "
                "if training diverged, lower the lr"
            )
            return DiffExcluded(name=name, reason=reason)
    return None


def _peers(state: State, round_: Round, name: str) -> list[tuple[str, Diff]]:
    """The round's other diffs and, if one client alone could set their median, last round's."""
    others = [(other, diff) for other, diff in round_.diffs.items() if other != name and diff.norm]
    if len(others) > 1 or round_.number == 1:
        return others
    earlier = state.rounds[round_.number - 2]
    return others + [(other, diff) for other, diff in earlier.diffs.items() if diff.norm]


def _work(state: State, name: str, diff: Diff) -> int:
    return state.clients[name].samples * len(diff.epoch_losses)
