"""The round records that go with a report: the run's charter and events, less all secrets."""

from collections.abc import Iterator, Sequence
from importlib.metadata import version

from fedgant.common.config.settings import ScoringSettings
from fedgant.server.logic import events
from fedgant.server.logic.events import Event, Record
from fedgant.server.logic.state import Charter, State, replay
from fedgant.server.logic.terms import public_settings, terms_of
from fedgant.server.scoring.measurements import Findings

METHOD = 4
"""The arithmetic from evidence to report. Whoever changes it keeps the old for `fedgant verify`."""
FORMAT_OF_METHOD = {1: 2, 2: 3, 3: 4, 4: 5}
"""So far, the methods differ only in which format's settings the report lists."""


class RunRecord(Record):
    method: int
    fedgant_version: str
    charter: Charter
    events: tuple[Event, ...]
    scoring: ScoringSettings
    """As used for this result. The charter has those that the clients joined under."""
    official: bool
    findings: Findings | None

    def state(self) -> State:
        return replay(self.charter, self.events)


def make_record(
    charter: Charter,
    history: Sequence[Event],
    scoring: ScoringSettings,
    official: bool,
    findings: Findings | None,
) -> RunRecord:
    return RunRecord(
        method=METHOD,
        fedgant_version=version("fedgant"),
        charter=public_charter(charter),
        events=tuple(public_events(history)),
        scoring=scoring,
        official=official,
        findings=findings,
    )


def pays_alike(one: ScoringSettings, other: ScoringSettings) -> bool:
    """The cross-check changes no score."""
    return one.model_copy(update={"cross_check": other.cross_check}) == other


def public_charter(charter: Charter) -> Charter:
    settings = charter.settings.model_validate(public_settings(charter.settings))
    return charter.model_copy(
        update={"settings": settings, "sites": (), "terms": terms_of(charter)}
    )


def public_events(history: Sequence[Event]) -> Iterator[Event]:
    """A data fingerprint becomes the name of its first holder, which still shows who shares it."""
    holders: dict[str, str] = {}
    for event in history:
        if isinstance(event, events.ClientJoined):
            holder = event.fingerprint and holders.setdefault(event.fingerprint, event.name)
            yield event.model_copy(update={"ticket_hash": "", "fingerprint": holder})
        elif not isinstance(event, events.RunScored | events.ResultsCollected | events.RunFinished):
            yield event
