"""Recomputes a report from its evidence, and names whatever differs."""

import json
import math
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from fedgant.common.config.loader import by_key
from fedgant.common.documents.report import FreeRiderCheck, Report
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256
from fedgant.server.logic.terms import render_terms
from fedgant.server.report.build import build_report
from fedgant.server.report.files import public_files, read_logits
from fedgant.server.report.record import RunRecord, pays_alike, read_record
from fedgant.server.report.tables import contributions_table, rounds_table
from fedgant.server.scoring.measurements import Logits
from fedgant.server.storage.folders import ResultsFolder, RunFolder

_TOLERANCE = 1e-9
"""Machines add floats up in different orders."""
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
    """A result does not verify. The message lists what differs."""

    _MOST_SHOWN = 40

    def __init__(self, path: Path, problems: list[str]) -> None:
        shown, left = problems[: self._MOST_SHOWN], len(problems) - self._MOST_SHOWN
        more = [f"and {left:,} more"] if left > 0 else []
        super().__init__("\n  ".join([f"{path} does not verify:", *shown, *more]))


@dataclass(frozen=True)
class Verified:
    """A result whose report has been found to follow from its evidence."""

    folder: ResultsFolder
    record: RunRecord
    logits: Logits | None
    report: Report
    reworded: list[str]
    """The warnings that the evidence gives, where the report has other words for them."""
    unstated_checks: tuple[FreeRiderCheck, ...]
    """The free-rider checks that the evidence gives, where the report is too old to list them."""


def verify_arithmetic(folder: ResultsFolder) -> Verified:
    """Raises MismatchError, unless every file and every figure is as the evidence says."""
    stated = _read_report(folder)
    hashes = stated["files"]
    require_none(folder.path, _changed_files(folder, [folder.record], hashes))
    record = read_record(folder.record)
    with refusing_malformed(folder.path):
        files = public_files(folder, record.state)
        if folder.labels in files and RunFolder.holding(folder.path):
            files += folder.confidential
        require_none(folder.path, _changed_files(folder, files, hashes))
        logits = read_logits(folder, record.state)
        listed = [*files, *(folder.confidential if logits else ())]
        known = {name: str(hashes.get(name)) for name in map(folder.name_of, listed)}
        known[folder.model.name] = record.state.model
        recomputed = build_report(record, logits, record.score(logits), known)
        expected = _without(recomputed.model_dump(mode="json"), record.later_fields())
        reworded = _adopt_wording(stated, expected)
        wrong = [f"report.json: {line}" for line in differences(stated, expected)]
        report = Report.model_validate(expected if wrong else stated)
        require_none(
            folder.path,
            [*wrong, *_wrong_tables(folder, record, report), *_broken_terms(record, report)],
        )
    unstated = () if report.free_rider_checks else recomputed.free_rider_checks
    return Verified(folder, record, logits, report, reworded, unstated)


@contextmanager
def refusing_malformed(path: Path) -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        problem = f"evidence/ is not as fedgant writes it ({type(error).__name__}: {error})"
        raise MismatchError(path, [f"{problem:.300}"]) from None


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


def _changed_files(
    folder: ResultsFolder, files: list[Path], hashes: dict[str, str]
) -> Iterator[str]:
    for file in files:
        name = folder.name_of(file)
        if not file.is_file():
            yield f"{name} is missing"
        elif file_sha256(file) != hashes.get(name):
            yield f"{name} has changed: its hash is not the one in report.json"


def _without(tree: Any, fields: Set[str], prefix: str = "") -> Any:
    """A report's JSON as an older release wrote it, without these dotted fields."""
    if isinstance(tree, list):
        return [_without(item, fields, prefix) for item in tree]
    if not (isinstance(tree, dict) and any(field.startswith(prefix) for field in fields)):
        return tree
    kept = (key for key in tree if prefix + key not in fields)
    return {key: _without(tree[key], fields, f"{prefix}{key}.") for key in kept}


def _adopt_wording(stated: dict[str, Any], expected: dict[str, Any]) -> list[str]:
    """Copies the report's wording of each warning into `expected`, and returns what it replaced.

    Another release may word a warning otherwise, but the report must have one sentence for each.
    """
    places = [(stated, expected, "notes", "")]
    if isinstance(clients := stated.get("clients"), list):
        pairs = zip(clients, expected["clients"], strict=False)
        places += [(theirs, ours, "flags", f"{ours['name']}: ") for theirs, ours in pairs]
    reworded = []
    for theirs, ours, key, whose in places:
        words = theirs.get(key) if isinstance(theirs, dict) else None
        is_text = isinstance(words, list) and all(isinstance(one, str) for one in words)
        if words and is_text and len(words) == len(ours[key]):
            reworded += [
                whose + own for own, one in zip(ours[key], words, strict=True) if own != one
            ]
            ours[key] = words
    return reworded


def _wrong_tables(folder: ResultsFolder, record: RunRecord, report: Report) -> Iterator[str]:
    tables = {folder.rounds_table: rounds_table, folder.contributions_table: contributions_table}
    for file, make in tables.items():
        if not file.is_file():
            yield f"{file.name} is missing"
        elif file.read_bytes() != make(report, record.later_fields()).encode():
            yield f"{file.name} has changed: it does not hold the report's figures"


def _broken_terms(record: RunRecord, report: Report) -> Iterator[str]:
    charter = record.charter
    used = render_terms(charter)
    for line in differences(json.loads(charter.terms), json.loads(used), only_stated=True):
        yield f"The terms that clients joined under were not kept: {line}"
    shown = dict(by_key(report.settings))
    for key, _ in by_key(json.loads(charter.terms)["settings"]):
        if key not in shown:
            yield f"report.json lacks {_shown(key)}, a setting that clients joined under"
    if record.official and not pays_alike(record.scoring, charter.settings.scoring):
        yield "The result is marked official, but its scoring settings are not the run's"


def differences(
    stated: Any, found: Any, path: str = "", only_stated: bool = False
) -> Iterator[str]:
    """Where two JSON values differ, in words. With `only_stated`, `found` may have more keys."""
    if isinstance(stated, dict) and isinstance(found, dict):
        for key in stated if only_stated else stated | found:
            inner = f"{path}.{key}".removeprefix(".")
            if key in stated and key in found:
                yield from differences(stated[key], found[key], inner, only_stated)
            else:
                yield f"{_shown(inner)} {'has been added' if key in stated else 'is missing'}"
    elif isinstance(stated, list) and isinstance(found, list) and len(stated) == len(found):
        for index, (one, other) in enumerate(zip(stated, found, strict=True)):
            label = (
                other.get("name", other.get("round", index)) if isinstance(other, dict) else index
            )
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
