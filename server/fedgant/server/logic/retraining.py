"""What the coordinator does next, while it scores a run by retraining."""

import math
from collections.abc import Set
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from fedgant.common.documents.status import RETRAINED, Progress
from fedgant.common.files import sha256
from fedgant.common.text import format_duration
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.coalitions import choose_coalitions
from fedgant.server.logic.events import BundleClosed, RetrainingEnded, RunFailed
from fedgant.server.logic.retraining_state import Bundle
from fedgant.server.logic.state import State
from fedgant.server.logic.tasks import is_unscored, owes_solo, round_of
from fedgant.server.logic.waiting import Wait, deadline_from, deadline_of, wait_for

_ATTEMPTS = 3
"""A fold takes on at most this many times its planned coalitions, however clients come and go."""


@dataclass(frozen=True)
class OpenRetraining:
    """The step of starting the retraining, and of handing out the model meanwhile."""


@dataclass(frozen=True)
class OpenBundle:
    """The step of opening a bundle, with as many of the first of these coalitions as fit."""

    fold: int
    coalitions: tuple[int, ...]
    clients: tuple[str, ...]


@dataclass(frozen=True)
class AverageBundle:
    """The step of ending a bundle's round, with the diffs that have come."""

    bundle: Bundle


Step = (
    Wait | OpenRetraining | OpenBundle | AverageBundle | BundleClosed | RetrainingEnded | RunFailed
)


def is_unfinished(state: State) -> bool:
    return state.settings.scoring.retrains and not (state.retraining and state.retraining.is_over)


def next_step(state: State, now: float, attendance: Attendance) -> Step:
    if not (retraining := state.retraining):
        return OpenRetraining()
    if bundle := retraining.open_bundle:
        return _during_bundle(state, bundle, now, attendance)
    if not retraining.members:
        rounds = state.charter.plan.rounds
        timeout = state.settings.federation.round_timeout * rounds * state.settings.scoring.folds
        owing = [name for name in sorted(state.clients) if owes_solo(state, name)]
        if wait := _wait(
            state, owing, "train alone", retraining.opened_at, timeout, now, attendance
        ):
            return wait
    for fold in range(state.settings.scoring.folds):
        clients = _available(state, fold, now, attendance)
        if due := due_coalitions(state, fold, clients):
            return OpenBundle(fold, due, tuple(sorted(clients)))
    return RetrainingEnded()


def _during_bundle(state: State, bundle: Bundle, now: float, attendance: Attendance) -> Step:
    silent = list(filter(bundle.awaits, sorted(bundle.clients)))
    models = max((len(bundle.slots_of(name)) for name in bundle.clients), default=1)
    timeout = state.settings.federation.round_timeout * models
    where = f"fold {bundle.fold + 1} of {state.settings.scoring.folds}"
    duty = f"test the retrained models on {where}"
    if bundle.is_training:
        duty = f"retrain coalitions in {where}, round {round_of(state, bundle)}"
    if wait := _wait(state, silent, duty, bundle.opened_at, timeout, now, attendance):
        return wait
    return AverageBundle(bundle) if bundle.is_training else BundleClosed()


def _wait(
    state: State,
    names: list[str],
    duty: str,
    since: float,
    timeout: float,
    now: float,
    attendance: Attendance,
) -> Wait | RunFailed | None:
    """A step may be many rounds' work, but a client that is away has only one round's time."""
    deadline = deadline_from(state, since, timeout)
    deadlines = {name: _deadline_of(state, name, deadline, attendance) for name in names}
    if awaited := [name for name in names if now < deadlines[name]]:
        return wait_for(awaited, duty, max(deadlines.values()), attendance)
    if _is_everyone_away(state, attendance) and not all(map(attendance.is_revoked, names)):
        within = format_duration(state.settings.federation.round_timeout)
        return RunFailed(
            reason=f"No client came to {duty} within federation.round_timeout ({within}). The "
            "shares need the clients, so start them again too."
        )
    return None


def _deadline_of(state: State, name: str, deadline: float, attendance: Attendance) -> float:
    if name in attendance.long_away:
        return -math.inf
    return deadline_of(state, name, deadline, state.settings.federation.round_timeout, attendance)


def _is_everyone_away(state: State, attendance: Attendance) -> bool:
    """Then the fault may be the coordinator's, and going on would lose the shares for good."""
    scored = (name for name in state.clients if not is_unscored(state, name))
    return not state.is_hurried and all(map(attendance.is_away, scored))


def _available(state: State, fold: int, now: float, attendance: Attendance) -> set[str]:
    """One that has missed a step rests until the next fold, so it holds up each only once."""
    clients = {*state.retrained_clients()}
    clients -= {name for bundle in _bundles_of(state, fold) for name in bundle.missed}
    if _is_everyone_away(state, attendance):
        return {name for name in clients if not attendance.is_revoked(name)}
    return {name for name in clients if now < _deadline_of(state, name, math.inf, attendance)}


def due_coalitions(state: State, fold: int, clients: Set[str]) -> tuple[int, ...]:
    """Those that a fold still needs, in the order in which they fill bundles.

    They are planned for the members that are there, so that an absence costs only its own. In a
    private run it costs none, since no client need be there for a model to be made.
    """
    members, earlier = state.retrained_members(), _bundles_of(state, fold)
    trains = bool(state.bundle_rounds)
    attempted = sum(len(bundle.coalitions) for bundle in earlier)
    if not clients or attempted >= _ATTEMPTS * len(_planned(state, len(members), fold)):
        return ()
    present = [k for k, member in enumerate(members) if {*member.clients} <= clients or not trains]
    planned = _planned(state, len(present), fold) if present else (0,)
    due = {sum(1 << k for bit, k in enumerate(present) if mask >> bit & 1) for mask in planned}
    due |= {1 << k for k, member in enumerate(members) if len(member.clients) == 1}
    due -= {mask for bundle in earlier if not bundle.is_dropped for mask in bundle.coalitions}
    # No client knows all of these hashes, so a model's place says nothing about its coalition.
    secret = sha256("".join(state.clients[m.clients[0]].solos[fold] for m in members).encode())
    return tuple(sorted(due, key=lambda mask: sha256(f"{secret} {mask:x}".encode())))


def _bundles_of(state: State, fold: int) -> list[Bundle]:
    assert state.retraining
    return [bundle for bundle in state.retraining.bundles if bundle.fold == fold]


def _planned(state: State, members: int, fold: int) -> tuple[int, ...]:
    assert state.retraining
    wanted, is_cheap = state.settings.scoring.coalitions, state.retraining.is_cheap
    if most := state.charter.plan.fold_models:
        wanted = most - 1
    return _chosen(members, wanted, is_cheap, state.settings.seed, fold)


@lru_cache(32)
def _chosen(
    members: int, wanted: int | Literal["auto", "all"], is_cheap: bool, seed: int, fold: int
) -> tuple[int, ...]:
    return tuple(choose_coalitions(members, wanted, is_cheap, seed, fold))


def progress(state: State) -> Progress | None:
    """Counts the models that are tested, and those of the open bundle by their rounds so far."""
    if not ((retraining := state.retraining) and retraining.members):
        return None
    members, folds = len(retraining.members), range(state.settings.scoring.folds)
    total = sum(len(_planned(state, members, fold)) for fold in folds)
    steps = state.bundle_rounds + 1
    done = sum(
        len(bundle.coalitions) * ((round_of(state, bundle) - 1) / steps if bundle.is_open else 1)
        for bundle in retraining.bundles
        if not bundle.is_dropped
    )
    done = min(done, total)
    left = max(retraining.seconds, 0) * (total - done) / done if done else None
    return Progress(label=RETRAINED, done=int(done), total=total, seconds_left=left)
