"""The report's rounds and clients as CSV. A new column goes last, since programs read these."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence, Set

from fedgant.common.documents.report import Report
from fedgant.common.metrics import METRICS

_ROUND_COLUMNS = (
    "round",
    "accuracy",
    "loss",
    "train_loss",
    "client_accuracy",
    "duration",
    "bytes_up",
    "bytes_down",
    "picked",
    "reported",
    "rejected",
)
_CLIENT_COLUMNS = (
    "name",
    "samples",
    "share",
    "share_low",
    "share_high",
    "payout",
    "shapley",
    "rounds_picked",
    "rounds_credited",
    "gant",
    "gant_audition",
    "gant_last_round",
    "flags",
    "rounds_faked",
    "share_on_test_data",
)


def rounds_table(report: Report, without: Set[str] = frozenset()) -> str:
    """Formats the rounds as CSV.

    `without` has the fields that an older report lacks, as in `rounds.loss`.
    """
    columns = dict.fromkeys([*_ROUND_COLUMNS, *(c.field for m in METRICS for c in m.curves)])
    rows = (
        vars(round_) | {"rejected": tuple(f"{r.name}: {r.reason}" for r in round_.rejected)}
        for round_ in report.rounds
    )
    return _csv([column for column in columns if f"rounds.{column}" not in without], rows)


def contributions_table(report: Report, without: Set[str] = frozenset()) -> str:
    rows = []
    for client in report.clients:
        low, high = client.share_interval or (None, None)
        rows.append(vars(client) | {"share_low": low, "share_high": high})
    return _csv([column for column in _CLIENT_COLUMNS if f"clients.{column}" not in without], rows)


def _csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = " | ".join(value)
    # A spreadsheet would run such a name as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value
