"""The report's rounds and clients as CSV. A new column goes last, since programs read these."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence, Set

from fedgant.common.documents.evaluation import Evaluation
from fedgant.common.documents.report import Report
from fedgant.common.metrics import METRICS
from fedgant.common.text import formula_safe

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
    "metric",
    "test_metric",
    "held_out",
    "held_out_by_site",
    "kept",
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
    "metric",
    "alone",
    "joint",
    "gain",
    "gain_low",
    "gain_high",
)
_FROM_THE_EVALUATION = {"metric", "kept", "alone", "joint", "gain", "gain_low", "gain_high"}


def rounds_table(report: Report, without: Set[str] = frozenset()) -> str:
    """Formats the rounds as CSV.

    `without` has the fields that an older report lacks, as in `rounds.loss`.
    """
    columns = dict.fromkeys([*_ROUND_COLUMNS, *(c.field for m in METRICS for c in m.curves)])
    evaluation = report.evaluation
    rows = (
        vars(round_)
        | {
            "rejected": tuple(f"{r.name}: {r.reason}" for r in round_.rejected),
            "metric": evaluation and evaluation.metric,
            "held_out_by_site": tuple(f"{n}: {v}" for n, v in round_.held_out_by_site.items()),
            "kept": evaluation and int(round_.round == evaluation.round),
        }
        for round_ in report.rounds
    )
    return _csv(_known("rounds", columns, without), rows)


def contributions_table(report: Report, without: Set[str] = frozenset()) -> str:
    rows = []
    for client in report.clients:
        low, high = client.share_interval or (None, None)
        gain = _gain(report.evaluation, client.name)
        rows.append(vars(client) | {"share_low": low, "share_high": high} | gain)
    return _csv(_known("clients", _CLIENT_COLUMNS, without), rows)


def _gain(evaluation: Evaluation | None, name: str) -> dict[str, object]:
    if not (evaluation and (site := evaluation.sites.get(name))):
        return dict.fromkeys(_FROM_THE_EVALUATION)
    low, high = site.gain_interval or (None, None)
    return {
        "metric": evaluation.metric,
        "alone": site.alone and site.alone.value(evaluation.metric),
        "joint": site.joint and site.joint.value(evaluation.metric),
        "gain": site.gain,
        "gain_low": low,
        "gain_high": high,
    }


def _known(part: str, columns: Iterable[str], without: Set[str]) -> list[str]:
    """Leaves out the columns that come from fields which the report lacks."""
    fields = {c: "evaluation" if c in _FROM_THE_EVALUATION else f"{part}.{c}" for c in columns}
    return [column for column, field in fields.items() if field not in without]


def _csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[column]) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, tuple):
        value = " | ".join(value)
    return formula_safe(value) if isinstance(value, str) else value
