"""The part of `fedgant verify` that checks signatures. It is all of it where no folder is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedgant.cli.output.terminal import say
from fedgant.common.documents.receipt import Receipt
from fedgant.common.documents.statement import (
    REPORT,
    TERMS,
    BadSignatureError,
    Signed,
    read_report_signature,
)
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import file_sha256
from fedgant.common.text import counted, listed, rounds_named
from fedgant.server.audit.proof import Findings, examine
from fedgant.server.audit.receipts import read_receipt, receipt_file
from fedgant.server.storage.folders import ResultsFolder

REMEDY = "Where a run's folder lacks report.sig, `fedgant report` writes it again."
_MOST_SHOWN = 20
_SEVERAL = {
    "amendment": "{count} amendments",
    "diff": "the diffs of {client} in {rounds}",
    "test": "the tests by {client} in {rounds}",
    "solo": "{count} solo models of {client}",
    "bundle-diffs": "{count} sets of diffs of {client} for retrained models",
    "bundle-report": "{count} reports of {client} on retrained models",
}


@dataclass(frozen=True)
class Document:
    """A receipt or a report, with those of its statements whose signatures hold."""

    path: Path
    statements: list[Signed]
    faults: list[str]
    result: ResultsFolder | None = None

    @classmethod
    def of_receipt(cls, path: Path, receipt: Receipt) -> "Document":
        statements, faults, path = [], [], receipt_file(path)
        for number, line in enumerate(receipt.signed, 1):
            try:
                statements.append(signed := Signed.read(line))
            except BadSignatureError as error:
                faults.append(f"statement {number} does not hold, since {error}")
                continue
            is_own = signed.subject.client in ("", receipt.name) and signed.run_id == receipt.run_id
            if not (is_own and signed.terms_sha256 == receipt.terms_sha256):
                faults.append(f"statement {number} is not for its client, run and terms")
        return cls(path, statements, faults)

    @classmethod
    def of_result(cls, result: ResultsFolder) -> "Document":
        try:
            signed = read_report_signature(result.signature)
        except BadSignatureError as error:
            return cls(result.report, [], [f"report.sig is damaged: {error}. {REMEDY}"], result)
        is_other = (
            signed and result.report.is_file() and file_sha256(result.report) != signed.sha256
        )
        faults = ["report.json has changed: it is not the one that report.sig signs"]
        return cls(result.report, [signed] if signed else [], faults * bool(is_other), result)


class Signatures:
    """The signatures of some receipts and reports, and what follows from them together."""

    def __init__(self, documents: Sequence[Document], key: str | None) -> None:
        """`key` is the coordinator's, if known. What another has signed is then left out."""
        self._documents, self._key = documents, key
        statements = [s for one in documents for s in one.statements if key in (None, s.key)]
        self._statements = statements
        self._findings = examine(statements, [one.result for one in documents if one.result])

    def raise_if_cheated(self) -> None:
        for found in (found for found in self._findings if found.proofs):
            whose = "The coordinator" if self._key else f"Whoever holds the key {found.key}"
            lines = [f"{whose} has CHEATED in run {found.run_id}, by its own signatures:"]
            lines += (f"  - {proof}" for proof in _first(found.proofs))
            lines.append(
                "fedgant signs no such thing by itself. The one other cause is an operator who "
                "resumed a copy or an older backup of the run folder, which no signature can tell "
                "from cheating."
            )
            raise FedgantError("\n".join([*lines, *self._about_the_key()]))

    def require_sound(self) -> None:
        for one in self._documents:
            if one.faults:
                heading = f"{one.path} is not as it was signed, which proves nothing of the signer:"
                raise FedgantError("\n  ".join([heading, *_first(one.faults)]))
            if self._key and all(signed.key != self._key for signed in one.statements):
                keys = listed(dict.fromkeys(signed.key for signed in one.statements))
                has = f"It is signed by {keys}." if keys else "It is unsigned."
                raise FedgantError(f"{one.path} is not signed by the key {self._key}. {has}")

    def describe(self) -> None:
        for one in self._documents:
            own = [signed for signed in one.statements if self._key in (None, signed.key)]
            if not own:
                say(f"{one.path} is UNSIGNED, so it proves nothing to a third party.", "yellow")
            for key in dict.fromkeys(signed.key for signed in own):
                signed = [signed for signed in own if signed.key == key]
                if one.result:
                    run_id, digest = signed[0].run_id, signed[0].sha256
                    say(f"The key {key} has signed the report of run {run_id}, SHA-256 {digest}")
                else:
                    say(f"In {one.path}, the key {key} has signed for {_in_brief(signed)}.")
        for found in self._findings:
            _describe_findings(found)
        if self.are_apart:
            say(
                "These are not all signed by one key for one run, so they were NOT COMPARED. "
                "Anyone can make a key, and a coordinator has a new one if it has lost its first.",
                "yellow",
            )
        for line in self._about_the_key():
            say(line)

    @property
    def are_apart(self) -> bool:
        """Whether no key has signed all the signed documents for one run."""
        signers = [{(s.key, s.run_id) for s in one.statements} for one in self._documents]
        return any(signers) and not set.intersection(*filter(None, signers))

    @property
    def exist(self) -> bool:
        return bool(self._statements)

    def sign(self, report: Path) -> bool:
        """Whether any of the documents has a statement on this very report."""
        digest = file_sha256(report)
        return any((s.subject, s.sha256) == (REPORT, digest) for s in self._statements)

    def _about_the_key(self) -> Iterator[str]:
        if self._statements and not self._key:
            yield (
                "That the key is the coordinator's is taken on trust. Compare it with the one that "
                "its operator has given you, or name that with --key."
            )


def _describe_findings(found: Findings) -> None:
    if found.found:
        say(f"The signed result has {counted(len(found.found), 'acknowledgement')} on record.")
    if found.set_aside:
        say("It does not count these, for reasons that are TAKEN ON TRUST:", "yellow")
        for line in _first([f"{s.subject}: {why}" for s, why in found.set_aside.items()]):
            say(f"  - {line}")
    if found.unchecked:
        say(
            f"No signed record here has the hashes to check "
            f"{counted(len(found.unchecked), 'acknowledgement')} by. An export has them, but for "
            "the class counts and tests of a run that hides those."
        )


def _in_brief(statements: Sequence[Signed]) -> str:
    by_kind: dict[str, list[Signed]] = {}
    for signed in statements:
        by_kind.setdefault(signed.subject.kind, []).append(signed)
    parts = []
    for kind, alike in by_kind.items():
        subject, subjects = alike[0].subject, {signed.subject for signed in alike}
        if subject == TERMS:
            parts.append(f"the terms of run {alike[0].run_id}")
        elif subject == REPORT:
            parts.append(f"the report with the SHA-256 {alike[0].sha256}")
        elif len(subjects) > 1 and kind in _SEVERAL:
            rounds = rounds_named({one.round for one in subjects})
            words = {"client": subject.client, "rounds": rounds, "count": len(subjects)}
            parts.append(_SEVERAL[kind].format(**words))
        else:
            parts.append(str(subject))
    return listed(parts, _MOST_SHOWN)


def _first(lines: list[str]) -> list[str]:
    left = len(lines) - _MOST_SHOWN
    return [*lines[:_MOST_SHOWN], *[f"and {left:,} more"] * (left > 0)]


def other_reports(paths: Sequence[Path]) -> list[Document]:
    """Each path is a folder with a report.sig, or that file, or the report.json beside it."""
    documents = []
    for path in paths:
        result = ResultsFolder(path if path.is_dir() else path.parent)
        if not path.is_dir() and path.name not in (result.report.name, result.signature.name):
            raise InputError(
                f"{path} is no folder, report.json or report.sig. Give an export or a client's "
                "state folder, or put those two files into a folder of their own."
            )
        if not (result.report.is_file() or result.signature.is_file()):
            raise InputError(f"There is no report.json or report.sig in {result.path}.")
        documents.append(Document.of_result(result))
    return documents


def verify_signatures(receipts: Sequence[Path], reports: Sequence[Path], key: str | None) -> None:
    if not (receipts or reports):
        raise InputError("Give a run folder or an export, or a --receipt or --report to check.")
    documents = [Document.of_receipt(path, read_receipt(path)) for path in receipts]
    signatures = Signatures(documents := [*documents, *other_reports(reports)], key)
    signatures.raise_if_cheated()
    signatures.require_sound()
    signatures.describe()
    if signatures.are_apart or not all(one.statements for one in documents):
        raise FedgantError("There is no verdict, since that needs one key's signature on each.")
    say(
        "The signatures hold, and none contradicts another. This does not check the shares, which "
        "`fedgant verify EXPORT` does.",
        "bold",
    )
