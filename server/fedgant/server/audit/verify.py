"""Recomputes a report from its evidence, and names whatever differs."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from fedgant.common.documents.report import FreeRiderCheck, Report
from fedgant.common.documents.strict_json import RepeatedKeyError, parse_json
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256, sha256
from fedgant.common.tensors.layout import UnusableError
from fedgant.server.audit.differences import differences
from fedgant.server.audit.history import history_problems
from fedgant.server.audit.terms import terms_problems
from fedgant.server.report.build import build_report
from fedgant.server.report.files import public_files, read_logits, read_reports
from fedgant.server.report.hidden_counts import members_record
from fedgant.server.report.reasons import reason_wordings
from fedgant.server.report.record import RunRecord, read_record
from fedgant.server.report.sentences import advice_on, wordings
from fedgant.server.report.tables import contributions_table, rounds_table
from fedgant.server.scoring.bundle_reports import Reports, tested_bundles
from fedgant.server.scoring.measurements import Logits
from fedgant.server.storage.folders import ResultsFolder, RunFolder

_HEADER_BYTES = 100_000_000
"""The limit of the safetensors format."""
_MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    SafetensorError,
    TypeError,
    UnusableError,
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
    fold_reports: Reports
    report: Report
    unstated_checks: tuple[FreeRiderCheck, ...]
    """The free-rider checks that the evidence gives, where the report is too old to list them."""
    whole: "Verified | None" = None
    """In a run folder that hides class counts: the result with them, which this one is made of."""

    @property
    def in_full(self) -> "Verified":
        """With all the evidence and figures that are here, and still the members' files."""
        return replace(self.whole, folder=self.folder) if self.whole else self


def verify_arithmetic(folder: ResultsFolder) -> Verified:
    """Raises MismatchError, unless every file and every figure is as the evidence says."""
    stated = _read_report(folder)
    hashes = stated["files"]
    require_none(folder.path, _changed_files(folder, [folder.record], hashes))
    record = read_record(folder.record)
    with refusing_malformed(folder.path):
        files = public_files(folder, record)
        run = RunFolder.holding(folder.path)
        if folder.labels in files and run and not run.is_purged:
            files += folder.confidential
        require_none(folder.path, _changed_files(folder, files, hashes))
        require_none(folder.path, _ambiguous_files(folder, files))
        logits = None if record.stated else read_logits(folder, record.state)
        reports = {} if record.stated else read_reports(folder, record.state)
        require_none(folder.path, _other_reports(record, reports))
        listed = [*files, *(folder.confidential if logits else ())]
        known = {name: str(hashes.get(name)) for name in map(folder.name_of, listed)}
        known[folder.model.name] = record.model_sha256
        recomputed = build_report(record, logits, record.score(logits, reports), known)
        expected = _without(recomputed.model_dump(mode="json"), record.later_fields())
        _adopt_wording(stated, expected, recomputed)
        _adopt_reasons(stated, expected, reason_wordings(recomputed, record.scoring))
        wrong = [f"report.json: {line}" for line in differences(stated, expected)]
        report = Report.model_validate(expected if wrong else stated)
        require_none(
            folder.path,
            [
                *record.version_problems(),
                *terms_problems(record, report),
                *history_problems(record),
                *_wrong_labels(logits),
                *wrong,
                *_wrong_tables(folder, record, report),
            ],
        )
    unstated = () if report.free_rider_checks else recomputed.free_rider_checks
    whole = _verify_whole(folder, record) if record.stated and run else None
    return Verified(folder, record, logits, reports, report, unstated, whole)


def _verify_whole(folder: ResultsFolder, record: RunRecord) -> Verified:
    """Verifies the result that has the class counts, and that the members' record is made of it."""
    name = folder.name_of(folder.whole.record)
    if not (folder.whole.report.is_file() and folder.whole.record.is_file()):
        raise MismatchError(folder.path, [f"{name}, or the report beside it, is missing"])
    if read_record(folder.whole.record).stated:
        raise MismatchError(folder.path, [f"{name} is not the whole record"])
    whole = verify_arithmetic(folder.whole)
    made = members_record(whole.record, whole.record.score(whole.logits, whole.fold_reports))
    wrong = differences(record.model_dump(mode="json"), made.model_dump(mode="json"))
    require_none(folder.path, (f"evidence/record.json is not made of {name}: {w}" for w in wrong))
    return whole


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
    if (folder.path / "receipt.json").is_file() and not (
        folder.record.parent.exists() or run.holds_run
    ):
        raise InputError(
            f"{folder.path} is a client's folder, which lacks the evidence. Get an export from the "
            f"coordinator, and run: fedgant verify EXPORT --receipt {folder.path / 'receipt.json'}"
            f"\nThis checks only its signatures: fedgant verify --receipt {folder.path} --report "
            f"{folder.path}"
        )
    if not folder.report.is_file():
        if folder.record.exists():
            raise MismatchError(folder.path, ["report.json is missing"])
        advice = "Finish the run first" if run.holds_run else "Give a run folder or an export"
        raise InputError(f"There is no report.json in {folder.path}. {advice}.")
    try:
        report = parse_json(folder.report.read_bytes())
    except RepeatedKeyError as error:
        raise MismatchError(folder.path, [f"report.json is ambiguous: {error}"]) from None
    except ValueError as error:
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
    elif run.is_purged:
        advice = "It has been purged, so it cannot be scored again to make some."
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
    if any(field.startswith(f"{prefix}*.") for field in fields):
        return {key: _without(value, fields, f"{prefix}*.") for key, value in tree.items()}
    kept = (key for key in tree if prefix + key not in fields)
    return {key: _without(tree[key], fields, f"{prefix}{key}.") for key in kept}


def _adopt_wording(stated: dict[str, Any], expected: dict[str, Any], report: Report) -> None:
    """Copies each of the report's warnings into `expected`, if some release has worded it so."""
    places = [(stated, expected["notes"], "notes", report.note_codes)]
    if isinstance(clients := stated.get("clients"), list):
        for theirs, ours, client in zip(clients, expected["clients"], report.clients, strict=False):
            places.append((theirs, ours["flags"], "flags", client.flag_codes))
    for theirs, sentences, key, notices in places:
        if isinstance(theirs, dict) and isinstance(theirs.get(key), list):
            for place, (words, notice) in enumerate(zip(theirs[key], notices, strict=False)):
                if words in wordings(notice):
                    sentences[place] = words
    # A later release may have advice on more codes.
    flags = (flag for client in report.clients for flag in client.flag_codes)
    known = [words for advice in advice_on([*report.note_codes, *flags]) for words in advice]
    given = stated.get("advice")
    if "advice" in expected and isinstance(given, list) and all(w in known for w in given):
        expected["advice"] = given


def _adopt_reasons(
    stated: dict[str, Any], expected: dict[str, Any], known: list[list[str]]
) -> None:
    """Does the same for each client's reason."""
    clients = stated["clients"] if isinstance(stated.get("clients"), list) else []
    for theirs, ours, words in zip(clients, expected["clients"], known, strict=False):
        if ours.get("reason") and isinstance(theirs, dict) and theirs.get("reason") in words:
            ours["reason"] = theirs["reason"]


def _ambiguous_files(folder: ResultsFolder, files: list[Path]) -> Iterator[str]:
    """Names the files whose JSON has a key twice. A file of tensors starts with some."""
    for file in files:
        with file.open("rb") as content:
            is_json = file.suffix == ".json"
            size = -1 if is_json else min(int.from_bytes(content.read(8), "little"), _HEADER_BYTES)
            try:
                parse_json(content.read(size))
            except RepeatedKeyError as error:
                yield f"{folder.name_of(file)} is ambiguous: {error}"


def _other_reports(record: RunRecord, reports: Reports) -> Iterator[str]:
    """Names the clients whose reports are not those that the record, and so a receipt, names."""
    for name, sent in reports.items():
        bundles = tested_bundles(record.state)
        on_record = {b.number: b.files[name] for b in bundles if name in b.files}
        if {number: sha256(content) for number, content in sent.items()} != on_record:
            yield f"evidence/ has other reports of {name} than evidence/record.json names"


def _wrong_labels(logits: Logits | None) -> Iterator[str]:
    """Checks what can be told of the labels without the generator, which goes class by class."""
    if logits and not torch.equal(logits.asked, logits.asked.sort().values):
        wrong = "these are not the classes that the generator was asked for"
        yield f"evidence/labels.safetensors: {wrong}"


def _wrong_tables(folder: ResultsFolder, record: RunRecord, report: Report) -> Iterator[str]:
    tables = {folder.rounds_table: rounds_table, folder.contributions_table: contributions_table}
    for file, make in tables.items():
        if not file.is_file():
            yield f"{file.name} is missing"
        elif file.read_bytes() != make(report, record.later_fields()).encode():
            yield f"{file.name} has changed: it does not hold the report's figures"
