"""A coordinator that changes its own run folder, and then makes all that it can agree again."""

import contextlib
import json
import sqlite3
from pathlib import Path

from safetensors.torch import load_file, save_file

from fedgant.common.documents.report import encode_report
from fedgant.common.files import file_sha256
from fedgant.server.presentation.files import write_page_or_warn
from fedgant.server.report.build import build_report, scored_event
from fedgant.server.report.files import read_logits, read_reports
from fedgant.server.report.record import RunRecord
from fedgant.server.report.tables import contributions_table, rounds_table
from fedgant.server.storage.folders import RunFolder


def report_of(folder):
    return json.loads(Path(folder, "report.json").read_text())


def shares_of(folder):
    return [client["share"] or 0 for client in report_of(folder)["clients"]]


@contextlib.contextmanager
def editing(file):
    content = json.loads(Path(file).read_text())
    yield content
    Path(file).write_text(json.dumps(content))


@contextlib.contextmanager
def editing_tensors(file):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    yield tensors
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)


def forge_a_report_to_match(path):
    """Builds the report and its tables from the evidence as it is now."""
    folder = RunFolder(path)
    record = RunRecord.model_validate_json(folder.record.read_bytes())
    files = report_of(path)["files"]
    files |= {name: file_sha256(path / name) for name in files if (path / name).exists()}
    logits = read_logits(folder, record.state)
    report = build_report(
        record, logits, record.score(logits, read_reports(folder, record.state)), files
    )
    folder.report.write_bytes(encode_report(report))
    # Unsigned, since a signature would give the forger away before any other check could.
    for file in (*folder.presentation, folder.signature):
        file.unlink(missing_ok=True)
    folder.contributions_table.write_bytes(contributions_table(report).encode())
    folder.rounds_table.write_bytes(rounds_table(report).encode())
    return record, report


def forge_a_run_to_match(path):
    """Also rewrites the store, and has the clients collect the forged report."""
    folder, (record, report) = RunFolder(path), forge_a_report_to_match(path)
    write_page_or_warn(path)
    events = [*record.events, scored_event(report, True)]
    with contextlib.closing(sqlite3.connect(folder.store.path)) as store, store:
        store.execute("UPDATE charter SET crc = NULL, json = ?", [record.charter.model_dump_json()])
        store.execute("DELETE FROM events")
        rows = [[event.model_dump_json()] for event in events]
        store.executemany("INSERT INTO events (json) VALUES (?)", rows)
    for file in folder.clients.glob("*/receipt.json"):
        with editing(file) as receipt:
            receipt |= {"report_sha256": file_sha256(folder.report), "signed": [], "key": None}
