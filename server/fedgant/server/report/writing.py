"""Putting the results into the run folder."""

import json

from fedgant.common.files import write_atomically
from fedgant.common.tensors import encode
from fedgant.server.logic.state import State
from fedgant.server.report.document import build_report
from fedgant.server.report.tables import contributions_csv, rounds_csv
from fedgant.server.scoring.scores import Scores
from fedgant.server.storage.run_folder import RunFolder


def write_model(folder: RunFolder, state: State) -> None:
    write_atomically(folder.model, folder.blobs.path(state.model).read_bytes())


def write_results(folder: RunFolder, state: State, scores: Scores | None) -> None:
    if scores and scores.generator and scores.test_set:
        folder.generator.parent.mkdir(exist_ok=True)
        write_atomically(folder.generator, encode(scores.generator))
        write_atomically(folder.test_set, encode({"x": scores.test_set.x, "y": scores.test_set.y}))
    report = build_report(state, scores)
    write_atomically(folder.rounds_table, rounds_csv(report).encode())
    write_atomically(folder.contributions_table, contributions_csv(report).encode())
    write_atomically(folder.report, f"{json.dumps(report, indent=2, allow_nan=False)}\n".encode())
