"""Checks of a result against the run's store and its stored files."""

from collections.abc import Iterator

from fedgant.server.audit.verify import Verified
from fedgant.server.logic.state import files_needed, replay
from fedgant.server.report.build import scored_event
from fedgant.server.report.record import public_charter, public_events
from fedgant.server.storage.blobs import DamagedFileError
from fedgant.server.storage.folders import RunFolder


def store_problems(verified: Verified, run: RunFolder) -> Iterator[str]:
    record, (charter, history) = verified.record, run.store.read()
    state, store = replay(charter, history), run.name_of(run.store.path)
    # Clients may come and go after the scoring.
    stored = tuple(public_events(history))[: len(record.events)]
    # The status shows the store's copy of the first result's scores.
    shown = state.scores if verified.folder.path == run.path else None
    if (public_charter(charter), stored) != (record.charter, record.events):
        yield f"{store} has changed: it does not hold the events of evidence/record.json"
    elif shown and shown != scored_event(verified.report, record.scoring.enabled):
        yield f"{store} has changed: it does not hold the scores and notes of report.json"
    for digest in sorted(files_needed(record.state)):
        try:
            run.blobs.checked(digest)
        except DamagedFileError as error:
            yield f"{run.name_of(error.path)} {error.problem}"
