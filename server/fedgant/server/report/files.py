"""The generated test set, and the labels and logits under `evidence/`, written and read back."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.files import read_in_pieces, sha256, write_atomically
from fedgant.common.names import natural_order
from fedgant.common.tensors.state_dicts import encode
from fedgant.server.logic.state import State
from fedgant.server.report.build import build_report
from fedgant.server.report.record import RunRecord
from fedgant.server.report.tables import contributions_csv, rounds_csv
from fedgant.server.scoring.measurements import ClientLogits, Examination, Logits
from fedgant.server.storage.blobs import Blobs
from fedgant.server.storage.folders import ResultsFolder


def logits_files(folder: ResultsFolder, state: State) -> dict[str, Path]:
    """For each client that is scored."""
    names = sorted(state.clients, key=natural_order)
    return {n: folder.logits(i) for i, n in enumerate(names) if state.clients[n].has_auditioned}


def public_files(folder: ResultsFolder, state: State) -> list[Path]:
    """All that a report rests on, and that any client may see."""
    logits = list(logits_files(folder, state).values())
    return [folder.model, folder.record, *([folder.labels] if logits else []), *logits]


def encode_examination(
    folder: ResultsFolder, state: State, examination: Examination
) -> Iterator[tuple[Path, bytes]]:
    marks = examination.marks
    yield folder.generator, encode(examination.generator)
    yield folder.test_set, encode({"x": examination.images, "y": marks.labels})
    yield folder.labels, _encode_tensors_of(marks)
    for name, file in logits_files(folder, state).items():
        yield file, _encode_tensors_of(marks.answers[name])


def read_marks(folder: ResultsFolder, state: State) -> Logits | None:
    files = logits_files(folder, state)
    answers = {name: ClientLogits(**load_file(file)) for name, file in files.items()}
    return Logits(answers=answers, **load_file(folder.labels)) if answers else None


def _encode_tensors_of(holder: Logits | ClientLogits) -> bytes:
    return encode({key: value for key, value in vars(holder).items() if isinstance(value, Tensor)})


def write_model(folder: ResultsFolder, blobs: Blobs, state: State) -> None:
    write_atomically(folder.model, read_in_pieces(blobs.path(state.model)))


def write_results(
    folder: ResultsFolder, record: RunRecord, examination: Examination | None
) -> dict[str, Any]:
    """Gives the report, which is written last: where it is, its evidence is too."""
    state = record.state()
    files = {folder.name_of(folder.model): state.model}

    def write(file: Path, content: bytes) -> None:
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, content)
        files[folder.name_of(file)] = sha256(content)

    # An interrupted scoring may have left these, and they show another report.
    for file in folder.presentation:
        file.unlink(missing_ok=True)
    write(folder.record, record.model_dump_json().encode())
    for file, content in encode_examination(folder, state, examination) if examination else ():
        write(file, content)
    report = build_report(record, examination.marks if examination else None, files)
    write_atomically(folder.rounds_table, rounds_csv(report).encode())
    write_atomically(folder.contributions_table, contributions_csv(report).encode())
    write_atomically(folder.report, f"{json.dumps(report, indent=2, allow_nan=False)}\n".encode())
    return report
