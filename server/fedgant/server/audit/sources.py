"""Checks of a result against the run's store and its stored files."""

from collections.abc import Iterator
from dataclasses import replace

from fedgant.common.files import file_sha256
from fedgant.server.audit.verify import Verified
from fedgant.server.logic.events import RunScored
from fedgant.server.logic.state import Round, State
from fedgant.server.logic.stored_files import files_kept_by_purge, files_needed
from fedgant.server.logic.transitions import replay
from fedgant.server.report.build import scored_event
from fedgant.server.report.files import shared_sha256
from fedgant.server.report.record import public_charter, public_events
from fedgant.server.storage.blobs import DamagedFileError
from fedgant.server.storage.folders import RunFolder


def store_problems(verified: Verified, run: RunFolder) -> Iterator[str]:
    record, (charter, history) = verified.in_full.record, run.store.read()
    state, store = replay(charter, history), run.name_of(run.store.path)
    # Clients may come and go after the scoring.
    stored = tuple(public_events(history))[: len(record.events)]
    if (public_charter(charter), stored) != (record.charter, record.events):
        yield f"{store} has changed: it does not hold the events of evidence/record.json"
    elif _counted(state) != _counted(record.state):
        yield f"{store} has events of the rounds that evidence/record.json leaves out"
    elif verified.folder.path == run.path:
        yield from _first_result_problems(verified, state.scores, store)
    for digest in sorted((files_kept_by_purge if run.is_purged else files_needed)(record.state)):
        try:
            run.blobs.checked(digest)
            is_final = digest == record.state.final_model
            if is_final and shared_sha256(run.blobs, record.state) != record.shared_sha256:
                yield "model.safetensors does not hold the shared layers of the final model"
        except DamagedFileError as error:
            yield f"{run.name_of(error.path)} {error.problem}"


def _counted(state: State) -> list[Round]:
    """The rounds less their rejections, since a late diff may come even after the scoring."""
    return [replace(round_, rejections={}, late=frozenset()) for round_ in state.rounds]


def _first_result_problems(
    verified: Verified, stored: RunScored | None, store: str
) -> Iterator[str]:
    if not stored:
        yield (
            f"{store} has no record of this result. If the coordinator was stopped as it wrote "
            "the result, run its command again"
        )
        return
    if not verified.report.official:
        yield "report.json is marked unofficial, and a run's first result never is"
    # The status shows the store's copy of the scores.
    scored = scored_event(verified.report, verified.record.scoring.enabled)
    if stored.model_copy(update={"report_sha256": scored.report_sha256}) != scored:
        yield f"{store} has changed: it does not hold the scores and notes of report.json"
    elif stored.report_sha256 not in (None, file_sha256(verified.folder.report)):
        yield f"report.json has changed: its hash is not the one in {store}"
