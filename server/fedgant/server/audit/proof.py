"""What a coordinator's own signatures prove against it.

Only signed statements count here, and the files that they name by hash. Nothing else in a receipt
does, since its holder could have written that.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from fedgant.common.documents.report import Report, read_report
from fedgant.common.documents.statement import REPORT, TERMS, Signed, Subject, sha256_of_amendment
from fedgant.common.errors import FedgantError
from fedgant.common.files import file_sha256
from fedgant.server.audit.verify import refusing_malformed
from fedgant.server.logic.acknowledgements import Acknowledgements
from fedgant.server.logic.state import State
from fedgant.server.report.record import RunRecord, read_record
from fedgant.server.storage.folders import ResultsFolder

_HIDDEN_WITH_COUNTS = ("class-counts", "audition-test", "test", "final-test")


@dataclass
class Findings:
    """What follows from all that one key has signed about one run."""

    key: str
    run_id: str
    proofs: list[str] = field(default_factory=list)
    """Each is something that the key has signed and contradicted."""
    found: set[Signed] = field(default_factory=set)
    """The acknowledgements that a signed result has on record."""
    set_aside: dict[Signed, str] = field(default_factory=dict)
    """Those of them that it does not count, with the reason that it gives."""
    unchecked: set[Signed] = field(default_factory=set)
    """Those that nothing given could be compared with."""


def examine(statements: Sequence[Signed], results: Sequence[ResultsFolder]) -> list[Findings]:
    """Compares only what has the same key and run, since anyone can sign with a key of its own."""
    reports = {one: file_sha256(one.report) for one in results if one.report.is_file()}
    groups: dict[tuple[str, str], list[Signed]] = {}
    for signed in dict.fromkeys(statements):
        groups.setdefault((signed.key, signed.run_id), []).append(signed)
    found = []
    for (key, run_id), group in groups.items():
        findings = Findings(key, run_id, list(_told_two_ways(group)))
        taken = [signed for signed in group if signed.subject not in (TERMS, REPORT)]
        known = [signed for signed in taken if signed.subject.is_known]
        digests = {signed.sha256 for signed in group if signed.subject == REPORT}
        dropped = {
            subject: result.report
            for result, digest in reports.items()
            if known and digest in digests
            for subject in _left_out(known, result, findings)
        }
        findings.proofs += (
            f"It has signed for {subject}, and has signed {report}, which leaves that out"
            for subject, report in dropped.items()
        )
        findings.unchecked = {*taken}
        found.append(findings)
    # By their texts, since a key that replaces a lost one signs everything again.
    checked = {signed.text for findings in found for signed in findings.found}
    for findings in found:
        findings.unchecked = {one for one in findings.unchecked if one.text not in checked}
    return found


def _told_two_ways(group: Sequence[Signed]) -> Iterator[str]:
    hashes = {
        "results": {signed.sha256 for signed in group if signed.subject == REPORT},
        "sets of terms": {signed.terms_sha256 for signed in group},
    }
    for what, digests in hashes.items():
        if len(digests) > 1:
            listing = " and ".join(sorted(digests))
            yield f"It has signed {len(digests)} different {what}, with the SHA-256 {listing}"


def _left_out(taken: Sequence[Signed], result: ResultsFolder, findings: Findings) -> list[Subject]:
    dropped: list[Signed] = []
    # What cannot be read proves nothing. It may be a later release's.
    with suppress(FedgantError), refusing_malformed(result.path):
        report = read_report(result.report)
        dropped += _compare_with_report(taken, report)
        named = report.files.get(result.name_of(result.record))
        if result.record.is_file() and file_sha256(result.record) == named:
            dropped += _compare_with_record(taken, read_record(result.record), findings)
    # The record knows better than the report, which in an earlier release may lack such a diff.
    return [signed.subject for signed in dropped if signed not in findings.set_aside]


def _compare_with_record(
    taken: Sequence[Signed], record: RunRecord, findings: Findings
) -> list[Signed]:
    on_record, dropped = Acknowledgements(record.charter, record.events), []
    subjects = {s for name in {one.subject.client for one in taken} for s, _ in on_record.of(name)}
    for signed in taken:
        subject = signed.subject
        if record.stated and subject.kind in _HIDDEN_WITH_COUNTS and subject in subjects:
            continue
        if (subject, signed.sha256) not in on_record:
            dropped.append(signed)
            continue
        findings.found.add(signed)
        is_latest = on_record.latest.get(subject) == signed.sha256
        if reason := _why_set_aside(record.state, subject, is_latest):
            findings.set_aside[signed] = reason
    return dropped


def _why_set_aside(state: State, subject: Subject, is_latest: bool) -> str | None:
    if subject.kind == "diff" and subject.round > len(state.rounds):
        return "the run was stopped before that round closed"
    if not is_latest:
        return "a later one took its place" if subject.round else "the client began again"
    if subject.kind == "diff" and subject.client not in state.rounds[subject.round - 1].diffs:
        return "it was enormous"
    bundles = state.retraining.bundles if state.retraining else ()
    if subject.kind.startswith("bundle-") and bundles[subject.part - 1].is_dropped:
        return "that bundle was dropped"
    return None


def _compare_with_report(taken: Sequence[Signed], report: Report) -> list[Signed]:
    """A report has no hashes of what was sent, but it names the clients and who answered when."""
    clients = {client.name for client in report.clients}
    answered = {
        round_.round: {*round_.reported, *(rejection.name for rejection in round_.rejected)}
        for round_ in report.rounds
    }

    amendments = set(enumerate(map(sha256_of_amendment, report.amendments), 1))

    def is_left_out(signed: Signed) -> bool:
        if (subject := signed.subject).kind == "amendment":
            return (subject.part, signed.sha256) not in amendments
        names = answered.get(subject.round, clients) if subject.kind == "diff" else clients
        return subject.client not in names

    return [signed for signed in taken if is_left_out(signed)]
