"""What a run's events say that the coordinator has taken from each client.

The coordinator signs only these, and a result's record has every such event. So whatever is signed
and is not found by the same rules in the record has been dropped. A rule must never change.
"""

from collections.abc import Iterable

from fedgant.common.documents.statement import (
    Subject,
    sha256_of_amendment,
    sha256_of_budget,
    sha256_of_figures,
)
from fedgant.server.logic import events
from fedgant.server.logic.events import Event
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.tasks import round_of
from fedgant.server.logic.transitions import apply

Taken = tuple[Subject, str]
"""Something that a client has sent, or an amendment, and its hash."""


class Acknowledgements:
    """All that has been taken, even if it has since ceased to count."""

    def __init__(self, charter: Charter, history: Iterable[Event]) -> None:
        self._by_client: dict[str, dict[Taken, None]] = {}
        self.latest: dict[Subject, str] = {}
        """The hash of the last one taken, unless its client has since begun again."""
        state = State.initial(charter)
        for event in history:
            self.observe(event, state, state := apply(state, event))

    def observe(self, event: Event, before: State, after: State) -> None:
        if isinstance(event, events.ClientJoined) and event.afresh:
            self.latest = {s: held for s, held in self.latest.items() if s.client != event.name}
        if taken := _acknowledged(event, before) or _amended(before, after):
            subject, digest = taken
            self.latest[subject] = digest
            self._by_client.setdefault(subject.client, {})[taken] = None

    def __contains__(self, taken: Taken) -> bool:
        return taken in self._by_client.get(taken[0].client, ())

    def of(self, name: str) -> list[Taken]:
        """With no name, the amendments."""
        return list(self._by_client.get(name, ()))


def _amended(before: State, after: State) -> Taken | None:
    if (number := len(after.amendments)) > len(before.amendments):
        return Subject("amendment", part=number), sha256_of_amendment(after.amendments[-1])
    return None


def _acknowledged(event: Event, state: State) -> Taken | None:
    """`state` is the one before the event."""
    # A client may join while the result is made, which is too late for the record and for pay.
    is_in_time = not state.has_all_rounds
    match event:
        case events.ClientJoined() if is_in_time:
            return Subject("images", event.name), sha256_of_figures([event.samples])
        case events.SpendingDeclared() if is_in_time:
            return Subject("budget", event.name), sha256_of_budget(event.spending)
        case events.HistogramReceived():
            return Subject("class-counts", event.name), sha256_of_figures(event.counts)
        case events.SamplesReceived() | events.SummaryReceived():
            return Subject("evidence", event.name), event.file
        case events.DiffAccepted():
            return Subject.of_diff(event.name, event.round), event.diff.file
        case events.SumsReceived():
            is_final = bool(state.open_tests and state.open_tests.is_final)
            subject = Subject.of_test(event.name, event.round, is_final)
            return subject, event.sums.file if event.sums else ""
        case events.SoloReceived():
            return Subject.of_retraining(event.name, "SOLO", event.fold, 0, 0), event.file
        case events.BundleAnswered() if event.file and (bundle := state.open_bundle):
            task, number = "RETRAIN" if bundle.is_training else "TEST", round_of(state, bundle)
            return Subject.of_retraining(event.name, task, 0, bundle.number, number), event.file
    return None
