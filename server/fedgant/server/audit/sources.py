"""Checks of the evidence against where it came from: the run's store, and the models."""

from collections.abc import Iterator

from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.files import file_sha256
from fedgant.common.models.classifier import Classifier
from fedgant.common.tensors.state_dicts import Tensors
from fedgant.server.audit.verify import Verified
from fedgant.server.logic.state import files_needed, replay
from fedgant.server.report.build import scored_event
from fedgant.server.report.record import public_charter, public_events
from fedgant.server.scoring.evaluate import logits_of
from fedgant.server.scoring.inputs import client_files
from fedgant.server.storage.folders import RunFolder

_TOLERANCE = 0.02
"""The error allowed, as a part of the largest logit. GPU convolutions keep about three digits."""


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
        if not (file := run.blobs.path(digest)).is_file():
            yield f"{run.name_of(file)} is missing"
        elif file_sha256(file) != digest:
            yield f"{run.name_of(file)} has changed: its hash is not its name"


def logits_problems(verified: Verified, classifier: Classifier, run: RunFolder) -> Iterator[str]:
    folder, kept = verified.folder, verified.logits
    assert kept
    x = load_file(folder.test_set)["x"]

    def gives(model: Tensors, stored: Tensor) -> bool:
        logits = logits_of(classifier, model, x)
        allowed = _TOLERANCE * logits.abs().max() + 1e-4
        return logits.shape == stored.shape and bool((logits - stored).abs().max() <= allowed)

    if not gives(load_file(folder.model), kept.joint):
        yield "evidence/labels.safetensors: these are not the joint model's logits"
    for files in client_files(verified.record.state, run.blobs):
        own = kept.clients[files.name]
        if not gives(files.audition_model(), own.audition):
            yield f"The stored logits of {files.name} are not those of its audition model"
        load, stored = files.last_round_model, own.last_round
        if load and (stored is None or not gives(load(), stored)):
            yield f"The stored logits of {files.name} are not those of its last-round model"
