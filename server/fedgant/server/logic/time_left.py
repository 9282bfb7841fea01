"""How long the rounds and the whole run will take yet, from what they have taken so far."""

from statistics import fmean

from fedgant.common.documents.status import RETRAINED, Progress
from fedgant.server.logic.observations import Observations
from fedgant.server.logic.state import State
from fedgant.server.logic.waiting import Wait

_ROUNDS_TO_EXTRAPOLATE = 5


def typical_round(state: State) -> float | None:
    """In seconds, of the latest finished rounds."""
    recent = state.rounds[max(state.rounds_done - _ROUNDS_TO_EXTRAPOLATE, 0) : state.rounds_done]
    return fmean(round_.duration or 0 for round_ in recent) if recent else None


def rounds_left(
    state: State, now: float, wait: Wait | None, observed: Observations
) -> float | None:
    """In seconds. The clients' progress tells more of the open round, and all of the first."""
    typical, later = typical_round(state), state.total_rounds - len(state.rounds)
    if not (round_ := state.open_round):
        return None if typical is None else typical * later
    awaited = wait.names if wait else ()
    contacts = filter(None, map(observed.contacts.get, awaited))
    ends = [contact.ends_at for contact in contacts if contact.ends_at]
    # A round does not wait for a slow client beyond its deadline.
    end = min(max(ends), wait.until) if ends and wait else now
    if typical is None:
        if not ends or len(ends) < len(awaited):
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
