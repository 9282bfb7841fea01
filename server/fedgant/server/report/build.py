"""The content of report.json, which follows from the record and the marks alone."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from fedgant.common.config.settings import ScoringSettings
from fedgant.common.documents.status import Contribution
from fedgant.common.files import sha256
from fedgant.common.names import natural_order
from fedgant.common.text import counted
from fedgant.server.logic.events import RunScored
from fedgant.server.logic.outliers import oversized
from fedgant.server.logic.state import State
from fedgant.server.logic.status import round_status
from fedgant.server.logic.terms import public_settings
from fedgant.server.report.record import FORMAT_OF_METHOD, RunRecord
from fedgant.server.scoring.measurements import Logits
from fedgant.server.scoring.participation import client_histories
from fedgant.server.scoring.score import ClientScore, Scores, judge

_UNOFFICIAL = (
    "This result is unofficial: it was not made with the scoring settings and method that the "
    "clients joined under."
)


def build_report(
    record: RunRecord, marks: Logits | None, files: Mapping[str, str]
) -> dict[str, Any]:
    state, plan = record.state(), record.charter.plan
    if record.scoring.enabled:
        histories, classes = client_histories(state), plan.images.classes
        scores = judge(
            histories, marks, record.findings, record.scoring, classes, state.settings.seed
        )
    else:
        scores = _unscored(state)
    settings = state.settings.model_copy(update={"scoring": record.scoring})
    return {
        "run_id": plan.run_id,
        "fedgant_version": record.fedgant_version,
        "official": record.official,
        "model_sha256": state.model,
        "terms_sha256": sha256(record.charter.terms.encode()),
        "settings": public_settings(settings, FORMAT_OF_METHOD[record.method]),
        "images": plan.images.model_dump(mode="json"),
        "rounds": [round_status(state, round_).model_dump(mode="json") for round_ in state.rounds],
        "clients": [
            client.model_dump(mode="json") | {"samples": state.clients[client.name].samples}
            for client in scores.clients
        ],
        "test_set_sizes": marks.sizes(marks.labels) if marks else None,
        "near_copies": record.findings.near_copies if record.findings else None,
        "notes": [*_notes_on_the_run(record, state), *scores.notes],
        "files": dict(files),
    }


def _notes_on_the_run(record: RunRecord, state: State) -> Iterator[str]:
    if not record.official:
        yield _UNOFFICIAL
    planned, patience = state.settings.federation.rounds, state.settings.federation.patience
    if patience and state.stopped_by == "patience":
        yield (
            f"The run stopped early, after round {state.total_rounds} of {planned}, since its loss "
            f"had not improved for {counted(patience, 'round')}."
        )
    elif state.total_rounds < planned:
        yield f"The operator stopped the run after round {state.total_rounds} of {planned}."
    large = Counter(name for round_ in state.rounds for name in oversized(state, round_))
    for name in sorted(large, key=natural_order):
        yield (
            f"In {counted(large[name], 'round')}, the diff of {name} was over "
            f"{state.settings.federation.max_norm_ratio:g} times the size of the others, and was "
            "kept. That is usual for a client with far more images or epochs. Otherwise, check it."
        )


def _unscored(state: State) -> Scores:
    clients = [
        ClientScore(name=name, rounds_picked=sum(name in r.picked for r in state.rounds))
        for name in sorted(state.clients, key=natural_order)
    ]
    return Scores(clients, ())


def as_event(report: Mapping[str, Any], scoring: ScoringSettings) -> RunScored:
    clients = report["clients"] if scoring.enabled else []
    return RunScored(contributions=tuple(map(Contribution.of, clients)), notes=report["notes"])
