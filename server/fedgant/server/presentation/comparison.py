"""Several runs side by side."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedgant.common.config.loader import by_key
from fedgant.common.config.settings import Settings
from fedgant.common.documents.amendment import TIMEOUTS
from fedgant.common.documents.report import Report, read_report
from fedgant.common.documents.status import RoundStatus
from fedgant.common.errors import InputError
from fedgant.common.metrics import ACCURACY, ChosenMetric, chosen_metric
from fedgant.server.logic.status import round_status
from fedgant.server.logic.terms import public_settings
from fedgant.server.storage.folders import RunFolder


@dataclass(frozen=True)
class Run:
    """What a comparison needs of one run."""

    rounds: Sequence[RoundStatus]
    """Those that are done."""
    samples: list[int]
    """Of each client."""
    settings: dict[str, Any]
    metric: ChosenMetric
    report: Report | None
    """None while the run is not finished."""


def read_run(path: Path) -> Run:
    folder = RunFolder(path)
    if folder.holds_run and not folder.report.exists():
        state = folder.store.load()
        rounds = [round_status(state, round_) for round_ in state.rounds[: state.rounds_done]]
        samples = [client.samples for client in state.clients.values()]
        metric = chosen_metric(state.settings.evaluation.metric)
        return Run(rounds, samples, public_settings(state.settings), metric, None)
    report = read_report(path)
    samples = [client.samples for client in report.clients]
    metric = chosen_metric(report.evaluation.metric if report.evaluation else ACCURACY.name)
    return Run(report.rounds, samples, _as_amended(report), metric, report)


def _as_amended(report: Report) -> dict[str, Any]:
    """The settings with which the run ended, by dotted key."""
    changes = (change for amendment in report.amendments for change in amendment.changes)
    # A config holds a timeout as a float, however whole it is.
    last = {c.key: float(c.after or 0) if c.key in TIMEOUTS else c.after for c in changes}
    return dict(by_key(report.settings)) | last


def label_runs(paths: Sequence[Path], labels: Sequence[str]) -> dict[str, Path]:
    """Maps a label to each run's folder.

    Without labels, each takes its folder's name, or its path if another has that name.
    """
    if labels and len(labels) != len(paths):
        raise InputError(f"Give one --label for each of the {len(paths)} folders, or none.")
    names = [path.resolve().name for path in paths]
    labels = labels or [
        name if names.count(name) == 1 else str(path)
        for name, path in zip(names, paths, strict=True)
    ]
    if repeated := [label for label, times in Counter(labels).items() if times > 1]:
        raise InputError(f"Two runs would be labelled {repeated[0]!r}. Give each only once.")
    return dict(zip(labels, paths, strict=True))


def differing_settings(runs: Sequence[Run]) -> dict[str, list[str | None]]:
    """Finds the settings in which the runs differ, with each run's value by key.

    An older run lacks the newer keys, and counts as having their defaults.
    """
    flat, defaults = [_as_text(run.settings) for run in runs], _as_text(public_settings(Settings()))
    keys = dict.fromkeys(key for own in flat for key in own)
    return {
        key: [own.get(key) for own in flat]
        for key in keys
        if len({own.get(key, defaults.get(key, "null")) for own in flat}) > 1
    }


def _as_text(settings: dict[str, Any]) -> dict[str, str]:
    return {
        key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for key, v in by_key(settings)
    }
