"""A result's files: the model, the evidence, the tables and the report, written and read back."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from fedgant.common.documents.report import Report, encode_report
from fedgant.common.files import Content, read_in_pieces, sha256, write_atomically
from fedgant.common.names import natural_order
from fedgant.common.tensors.state_dicts import Tensors, stream, without
from fedgant.server.logic.state import State
from fedgant.server.report.record import RunRecord
from fedgant.server.report.tables import contributions_table, rounds_table
from fedgant.server.scoring.bundle_reports import Reports, tested_bundles
from fedgant.server.scoring.measurements import ClientLogits, Evaluation, Logits
from fedgant.server.storage.blobs import Blobs
from fedgant.server.storage.folders import ResultsFolder

Evidence = dict[Path, Content]
"""The content of each file that a report rests on, but for the model."""


def logits_files(folder: ResultsFolder, state: State) -> dict[str, Path]:
    """The file of logits of each client that is scored."""
    names = sorted(state.clients, key=natural_order)
    tested = set(state.tested_auditions())
    return {n: folder.logits(i) for i, n in enumerate(names) if n in tested}


def report_files(folder: ResultsFolder, state: State) -> dict[str, Path]:
    """The file of reports of each client that has tested retrained models."""
    names = sorted(state.clients, key=natural_order)
    testers = {name for bundle in tested_bundles(state) for name in bundle.files}
    return {n: folder.fold_reports(i) for i, n in enumerate(names) if n in testers}


def public_files(folder: ResultsFolder, record: RunRecord) -> list[Path]:
    """All that a report rests on, and that whoever gets the report may see."""
    if record.stated:
        return [folder.model, folder.record]
    logits = list(logits_files(folder, record.state).values())
    reports = report_files(folder, record.state).values()
    return [folder.model, folder.record, *([folder.labels] if logits else []), *logits, *reports]


def encode_evidence(
    folder: ResultsFolder, record: RunRecord, evaluation: Evaluation | None, reports: Reports
) -> Evidence:
    """Encodes the content of each file of evidence.

    Tensors are not copied: their pieces are views of the evaluation's own memory.
    """
    files: dict[Path, Tensors] = {}
    if evaluation:
        logits = evaluation.logits
        files[folder.generator] = evaluation.generator
        files[folder.test_set] = {"x": evaluation.images, "y": logits.labels}
        files[folder.labels] = _tensors_of(logits)
        for name, file in logits_files(folder, record.state).items():
            files[file] = _tensors_of(logits.clients[name])
    for name, file in report_files(folder, record.state).items() if reports else ():
        files[file] = {
            str(number): torch.frombuffer(bytearray(content), dtype=torch.uint8)
            for number, content in reports[name].items()
        }
    pieces = {file: list(stream(tensors)) for file, tensors in files.items()}
    return {folder.record: record.model_dump_json().encode(), **pieces}


def hashes_of(folder: ResultsFolder, record: RunRecord, evidence: Evidence) -> dict[str, str]:
    """Hashes the model and each file of evidence, for the report's `files`."""
    hashes = {folder.name_of(file): sha256(content) for file, content in evidence.items()}
    return {folder.name_of(folder.model): record.model_sha256, **hashes}


def write_model(folder: ResultsFolder, blobs: Blobs, state: State) -> None:
    write_atomically(folder.model, _final_model(blobs, state))


def shared_sha256(blobs: Blobs, state: State) -> str | None:
    """The hash of model.safetensors, in a run with local layers."""
    return sha256(_final_model(blobs, state)) if state.charter.local else None


def _final_model(blobs: Blobs, state: State) -> Content:
    """It lacks any local layers, which are untrained here, so that nothing can load it as whole."""
    file, local = blobs.checked(state.final_model), {*state.charter.local}
    return stream(without(load_file(file), local)) if local else read_in_pieces(file)


def write_result(folder: ResultsFolder, evidence: Evidence, report: Report) -> str:
    """Writes the evidence, the tables and the report, and returns the report's hash.

    The report is written last, so wherever it exists, its evidence does too.
    """
    # An interrupted scoring may have left these, and they show another report.
    for file in folder.presentation:
        file.unlink(missing_ok=True)
    for file, content in evidence.items():
        file.parent.mkdir(exist_ok=True)
        write_atomically(file, content, secret=file in folder.confidential)
    write_atomically(folder.rounds_table, rounds_table(report).encode())
    write_atomically(folder.contributions_table, contributions_table(report).encode())
    write_atomically(folder.report, encoded := encode_report(report))
    return sha256(encoded)


def read_logits(folder: ResultsFolder, state: State) -> Logits | None:
    files = logits_files(folder, state)
    clients = {name: ClientLogits(**load_file(file)) for name, file in files.items()}
    return Logits(clients=clients, **load_file(folder.labels)) if clients else None


def read_reports(folder: ResultsFolder, state: State) -> Reports:
    return {
        name: {int(number): sent.numpy().tobytes() for number, sent in load_file(file).items()}
        for name, file in report_files(folder, state).items()
    }


def _tensors_of(holder: Logits | ClientLogits) -> Tensors:
    return {key: value for key, value in vars(holder).items() if isinstance(value, Tensor)}
