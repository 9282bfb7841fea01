"""Putting a result into its folder."""

import json
from pathlib import Path
from typing import Any

from fedgant.common.files import read_in_pieces, write_atomically
from fedgant.common.hashing import sha256
from fedgant.server.logic.state import State
from fedgant.server.report.document import build_report
from fedgant.server.report.evidence_files import encode_examination
from fedgant.server.report.record import RunRecord
from fedgant.server.report.tables import contributions_csv, rounds_csv
from fedgant.server.scoring.examination import Examination
from fedgant.server.storage.blobs import Blobs
from fedgant.server.storage.results_folder import ResultsFolder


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
