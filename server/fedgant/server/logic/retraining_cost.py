"""What scoring by retraining will cost, if every seat is taken and no client is absent."""

import math
from collections import Counter
from dataclasses import dataclass
from random import Random

from fedgant.common.config.privacy import private_solo_rounds
from fedgant.common.config.settings import Settings
from fedgant.server.logic.coalitions import choose_coalitions

_TESTS_IN_A_STEP = 3
"""Training on an image takes about as long as testing on it this many times."""
_TESTS_IN_A_PRIVATE_STEP = 12


@dataclass(frozen=True)
class ModelSize:
    """The bytes of one model without its frozen tensors, in each of its forms."""

    stored: int
    pulled: int
    diff: int
    report: int
    """Of its part in one client's report on a fold."""
    in_a_bundle: int
    """How many such models a bundle holds."""
    is_cheap: bool


@dataclass(frozen=True)
class RetrainingCost:
    """The totals of all folds. The transfers are those of the client that has the most."""

    models: int
    rounds: float
    """The time from start to end, as a number of ordinary rounds. It leaves the transfers out."""
    bytes_up: int
    bytes_down: int
    bytes_on_disk: int
    """The most that the coordinator holds for it."""


def retraining_cost(settings: Settings, size: ModelSize, side_by_side: int = 1) -> RetrainingCost:
    """Works the cost out. A client trains `side_by_side` models in the time of a round."""
    scoring, rounds, members = settings.scoring, settings.federation.rounds, _members(settings)
    clients, joined, most = sum(members), Counter[int](), settings.private_tests["fold_models"]
    tested, passes, working = 0, solo_rounds(settings), 0
    for fold in range(scoring.folds):
        wanted = most - 1 if most else scoring.coalitions
        coalitions = choose_coalitions(len(members), wanted, size.is_cheap, settings.seed, fold)
        tested += len(coalitions)
        # A run fills its bundles in an order that is as good as random.
        Random(fold).shuffle(coalitions)
        for first in range(0, len(coalitions), size.in_a_bundle):
            bundle = coalitions[first : first + size.in_a_bundle]
            trained = Counter(k for one in bundle if not most for k in _trainers(one, members))
            joined += trained
            if trained:
                # All wait for the busiest. In round 1 its models are equal, and it trains once.
                passes += 1 + (rounds - 1) * math.ceil(max(trained.values()) / side_by_side)
            diffs = sum(members[k] * count for k, count in trained.items())
            working = max(working, 2 * len(bundle) * size.stored + diffs * size.diff)
    held_out = settings.evaluation.holdout / (1 - settings.evaluation.holdout)
    in_a_step = _TESTS_IN_A_PRIVATE_STEP if most else _TESTS_IN_A_STEP
    epochs_tested = tested * ((scoring.folds > 1) + held_out) / scoring.folds / in_a_step
    exchanges = rounds * max(joined.values(), default=0)
    own = scoring.folds * size.diff + tested * size.report
    return RetrainingCost(
        models=tested - scoring.folds,
        rounds=passes + epochs_tested / settings.training.epochs / side_by_side,
        bytes_up=own + exchanges * size.diff,
        bytes_down=(exchanges + tested) * size.pulled,
        bytes_on_disk=clients * own + working + scoring.has_auditions * tested * size.stored,
    )


def solo_rounds(settings: Settings) -> int:
    """What a client trains alone, in all folds together, as a number of ordinary rounds."""
    folds, rounds = settings.scoring.folds, settings.federation.rounds
    if not settings.privacy.epsilon:
        return folds * rounds
    # Its batches lack one fold's images.
    return max(folds - 1, 1) * len(private_solo_rounds(rounds, folds))


def _members(settings: Settings) -> list[int]:
    """How many clients each member has. Those of the declared owners are taken to join."""
    members, seats = [], settings.federation.clients
    for clients in settings.scoring.owners.values():
        if count := min(len(clients), seats):
            members.append(count)
            seats -= count
    return members + [1] * seats


def _trainers(coalition: int, members: list[int]) -> list[int]:
    """The members that train it in a bundle. A single client has done so before the rounds."""
    inside = [k for k, bit in enumerate(reversed(f"{coalition:b}")) if bit == "1"]
    return inside if sum(members[k] for k in inside) > 1 else []
