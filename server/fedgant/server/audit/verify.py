"""Recomputes a report from its evidence, and names whatever differs."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256
from fedgant.server.logic.terms import state_terms
from fedgant.server.report.build import build_report
from fedgant.server.report.files import public_files, read_marks
from fedgant.server.report.record import METHOD, RunRecord, pays_alike
from fedgant.server.report.tables import contributions_csv, rounds_csv
from fedgant.server.scoring.measurements import Logits
from fedgant.server.storage.folders import ResultsFolder, RunFolder

_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    SafetensorError,
    TypeError,
    ValueError,
)
"""What a forged file can raise in code that is written for sound ones."""


class MismatchError(FedgantError):
    _MOST_SHOWN = 40

    def __init__(self, path: Path, problems: list[str]) -> None:
        shown, left = problems[: self._MOST_SHOWN], len(problems) - self._MOST_SHOWN
        more = [f"and {left:,} more"] if left > 0 else []
        super().__init__("\n  ".join([f"{path} does not verify:", *shown, *more]))


@dataclass(frozen=True)
class Verified:
    folder: ResultsFolder
    record: RunRecord
    marks: Logits | None
    report: dict[str, Any]


def verify_arithmetic(folder: ResultsFolder) -> Verified:
    """Raises MismatchError, unless every file and every figure is as the evidence says."""
    report = _read_report(folder)
    hashes = report["files"]
    require_none(folder.path, _changed_files(folder, [folder.record], hashes))
    record = _read_record(folder)
    try:
        state = record.state()
        files = public_files(folder, state)
        if folder.labels in files and RunFolder.holding(folder.path):
            files += folder.confidential
        require_none(folder.path, _changed_files(folder, files, hashes))
        marks = read_marks(folder, state)
        listed = {
            folder.name_of(file) for file in [*files, *(folder.confidential if marks else ())]
        }
        known = {name: hashes.get(name) for name in listed} | {folder.model.name: state.model}
        recomputed = build_report(record, marks, known)
        require_none(folder.path, _wrong_figures(folder, record, report, recomputed))
    except _MALFORMED as error:
        problem = f"evidence/ is not as fedgant writes it ({type(error).__name__}: {error})"
        raise MismatchError(folder.path, [f"{problem:.300}"]) from None
    return Verified(folder, record, marks, report)


def require_none(path: Path, problems: Iterable[str]) -> None:
    if found := list(problems):
        raise MismatchError(path, found)


def _read_report(folder: ResultsFolder) -> dict[str, Any]:
    run = RunFolder(folder.path)
    if not folder.report.is_file():
        if folder.record.exists():
            raise MismatchError(folder.path, ["report.json is missing"])
        advice = "Finish the run first" if run.holds_run else "Give a run folder or an export"
        raise InputError(f"There is no report.json in {folder.path}. {advice}.")
    try:
        report = json.loads(folder.report.read_bytes())
    except (ValueError, RecursionError) as error:
        raise MismatchError(folder.path, [f"report.json is not JSON: {error}"]) from None
    if isinstance(report, dict) and isinstance(report.get("files"), dict):
        return report
    if folder.record.exists() or not run.holds_run:
        raise MismatchError(folder.path, ["report.json has no list of files to check it by"])
    advice = f"This makes a result that can be verified and exported: fedgant score {folder.path}"
    if later := run.rescorings():
        advice = f"Give a later result, such as {later[-1].path}"
    elif not run.store.load().settings.scoring.enabled:
        advice = "It has no scores to check."
    raise InputError(f"{folder.path} was written by a fedgant that kept no evidence. {advice}")


def _read_record(folder: ResultsFolder) -> RunRecord:
    try:
        record = RunRecord.model_validate_json(folder.record.read_bytes())
    except ValidationError:
        record = None
    if not record or not 1 <= record.method <= METHOD:
        raise FedgantError(f"{folder.record} is damaged, or from a newer fedgant. Try an upgrade.")
    return record


def _changed_files(
    folder: ResultsFolder, files: list[Path], hashes: dict[str, str]
) -> Iterator[str]:
    for file in files:
        name = folder.name_of(file)
        if not file.is_file():
            yield f"{name} is missing"
        elif file_sha256(file) != hashes.get(name):
            yield f"{name} has changed: its hash is not the one in report.json"


def _wrong_figures(
    folder: ResultsFolder, record: RunRecord, report: dict[str, Any], recomputed: dict[str, Any]
) -> Iterator[str]:
    if wrong := list(differences(report, recomputed)):
        yield from (f"report.json: {line}" for line in wrong)
    tables = {folder.rounds_table: rounds_csv, folder.contributions_table: contributions_csv}
    for file, make in tables.items():
        if not file.is_file():
            yield f"{file.name} is missing"
        elif file.read_bytes() != make(recomputed if wrong else report).encode():
            yield f"{file.name} has changed: it does not hold the report's figures"
    charter = record.charter
    used = state_terms(charter)
    for line in differences(json.loads(charter.terms), json.loads(used), only_stated=True):
        yield f"The terms that clients joined under were not kept: {line}"
    if record.official and not pays_alike(record.scoring, charter.settings.scoring):
        yield "The result is marked official, but its scoring settings are not the run's"


_TOLERANCE = 1e-9
"""Machines add floats up in different orders."""


def differences(
    stated: Any, found: Any, path: str = "", only_stated: bool = False
) -> Iterator[str]:
    """With `only_stated`, `found` may have more keys."""
    if isinstance(stated, dict) and isinstance(found, dict):
        for key in stated if only_stated else stated | found:
            inner = f"{path}.{key}".removeprefix(".")
            if key in stated and key in found:
                yield from differences(stated[key], found[key], inner, only_stated)
            else:
                yield f"{_shown(inner)} {'has been added' if key in stated else 'is missing'}"
    elif isinstance(stated, list) and isinstance(found, list) and len(stated) == len(found):
        for index, (one, other) in enumerate(zip(stated, found, strict=True)):
            label = other.get("name", other.get("round")) if isinstance(other, dict) else index
            yield from differences(one, other, f"{path}[{label}]", only_stated)
    elif not _is_same(stated, found):
        yield f"{path} is {_shown(stated)}, and the evidence gives {_shown(found)}"


def _is_same(stated: Any, found: Any) -> bool:
    if isinstance(stated, float) and isinstance(found, float):
        return math.isclose(stated, found, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return bool(stated == found)


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text:.97}..."
