"""How long the rounds and the whole run will take yet, from what they have taken so far."""

import math
from statistics import fmean

from fedgant.common.documents.status import RETRAINED, Progress
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.observations import Observations
from fedgant.server.logic.state import State
from fedgant.server.logic.waiting import Wait

_ROUNDS_TO_EXTRAPOLATE = 5


def typical_round(state: State) -> float | None:
    """In seconds, of the latest finished rounds."""
    recent = state.rounds[max(state.rounds_done - _ROUNDS_TO_EXTRAPOLATE, 0) : state.rounds_done]
    seconds = [round_.duration or 0 for round_ in recent if not round_.is_resumed]
    # A client that has gone costs one deadline, and not one in each round.
    timely = [each for each in seconds if each < state.settings.federation.round_timeout]
    return fmean(timely if 2 * len(timely) >= len(seconds) else seconds) if seconds else None


def rounds_left(
    state: State, now: float, wait: Wait | None, attendance: Attendance, observed: Observations
) -> float | None:
    """In seconds. The clients' progress tells more of the open round, and all of the first."""
    typical, later = typical_round(state), state.total_rounds - len(state.rounds)
    awaited = wait.names if wait else ()
    ends = observed.ends_of(awaited).values()
    away = filter(attendance.is_away, awaited)
    is_held_up = any(observed.is_long_silent(name, now, state.started_at) for name in away)
    # The round waits for a lost client or a slow one until its deadline, and no longer.
    end = min(math.inf if is_held_up else max(ends, default=now), wait.until) if wait else now
    if not (round_ := state.open_round):
        return None if typical is None else typical * later + max(end - now, 0)
    if typical is None:
        if is_held_up or not ends or len(ends) < len(awaited):
            return None
        typical = max(end, now) - round_.opened_at
    return typical * later + max(round_.opened_at + typical - now, end - now, 0)


def what_follows(state: State, progress: Progress) -> str:
    """The work after that which `progress` counts. Nothing has timed it yet."""
    scoring = state.settings.scoring
    if state.phase == "scoring":
        return "the scores" if progress.label == RETRAINED else "the rest of the scoring"
    if scoring.retrains:
        return "the retraining"
    return "the scoring" if scoring.enabled else ""
