"""Holding the coordinator to its key, and keeping in the receipt what it signs."""

from collections.abc import Collection
from pathlib import Path

from fedgant.client.connection import Connection, Offer
from fedgant.client.options import ClientOptions
from fedgant.common import logs
from fedgant.common.documents.receipt import Receipt
from fedgant.common.documents.statement import (
    REPORT,
    TERMS,
    BadSignatureError,
    Signed,
    Statement,
    Subject,
)
from fedgant.common.errors import FedgantError
from fedgant.common.files import sha256
from fedgant.common.text import listed
from fedgant.proto import coordinator_pb2 as pb

_logger = logs.get_logger(__name__)


class UnprovenError(FedgantError):
    """The coordinator has not signed something as it must."""

    def __init__(self, subject: object, problem: str) -> None:
        super().__init__(
            f"This client stops, since it has no proof of {subject}: {problem}. Its receipt keeps "
            "all that was signed before. Tell the run's operator, and then run the command again."
        )


def coordinator_key(offer: Offer, options: ClientOptions) -> str | None:
    """The fingerprint of the key that has signed the terms, unless the coordinator signs nothing.

    It raises unless that is the key which the command line or the invite pins.
    """
    key = None
    if offer.statement:
        signed, terms = _read(offer.statement, TERMS), sha256(offer.terms.encode())
        if signed.text != Statement(offer.plan.run_id, terms, TERMS, terms).text:
            raise UnprovenError(TERMS, "the coordinator has signed others than it has sent")
        key = signed.key
    if pin := _given_pin(options):
        _require(key, *pin)
    return key


def pin_key(
    receipt: Receipt, key: str | None, offer: Offer, options: ClientOptions, folder: Path
) -> None:
    """Puts the key into the receipt, which pins it from then on if nothing else does."""
    if pin := _given_pin(options):
        how = f"as pinned by {pin[1]}"
    elif receipt.key:
        _require(key, receipt.key, f"the receipt in {folder}")
        how = "as when this client first joined"
    else:
        how = "which is pinned from now on. No invite names it, so compare it with the operator's"
    if not key:
        _logger.warning(
            "The coordinator's fedgant is too old to sign, so this client's receipt is unsigned, "
            "and proves nothing to a third party."
        )
        return
    _logger.info(f"The coordinator signs with the key {key}, {how}.")
    if receipt.key != key:
        receipt.key, receipt.key_from = key, pin[1] if pin else "first use"
    _keep(receipt, offer.statement)


def _given_pin(options: ClientOptions) -> tuple[str, str] | None:
    if options.coordinator_key:
        return options.coordinator_key, "--coordinator-key"
    invite = options.coordinator.invite
    return (invite.key, "the invite") if invite and invite.key else None


def _require(key: str | None, pinned: str, source: str) -> None:
    if not key:
        raise FedgantError(
            f"The coordinator signs nothing, and {source} pins its key {pinned}. Its fedgant may "
            "have been replaced by an older one. Ask the run's operator to upgrade it."
        )
    if key != pinned:
        raise FedgantError(
            f"The coordinator signs with the key {key}, and {source} pins {pinned}. Ask the run's "
            "operator why. If it has replaced a lost key, and tells you the new one itself, add "
            "--coordinator-key with that."
        )


def keep_acknowledgement(
    receipt: Receipt, verdict: pb.Verdict, subject: Subject, sent: str
) -> str | None:
    """Gives the hash of what the coordinator has taken, which for a duplicate may not be `sent`."""
    is_taken = verdict.outcome in (pb.Verdict.ACCEPTED, pb.Verdict.DUPLICATE)
    if not (receipt.key and (is_taken or verdict.statement)):
        return sent if is_taken else None
    signed = _checked(receipt, verdict.statement, subject)
    is_other_file = verdict.outcome == pb.Verdict.ACCEPTED and signed.sha256 != sent
    if signed.subject != subject or is_other_file:
        raise UnprovenError(subject, "the coordinator has signed for something else")
    if is_taken and signed.sha256 != sent:
        _logger.info(f"The coordinator already has another file as {subject}, and that one stands.")
    _keep(receipt, verdict.statement)
    return signed.sha256 if is_taken else None


def catch_up(receipt: Receipt, connection: Connection) -> list[str]:
    """Takes all that the coordinator signs for this client, since an answer may have been lost."""
    if not receipt.key:
        return []
    given, held = dict.fromkeys(connection.pull_statements()), set(receipt.signed)
    for line in (line for line in given if line not in held):
        signed = _checked(receipt, line, "what the coordinator has taken")
        subject, digest = signed.subject, signed.sha256
        if subject.client not in ("", receipt.name):
            raise UnprovenError(subject, "that is another client")
        receipt.signed.append(line)
        is_diff = subject == Subject.of_diff(receipt.name, subject.round)
        if is_diff and digest in receipt.sent.get(subject.round, ()):
            receipt.diffs_sha256[subject.round] = digest
    _review(receipt, given)
    return list(given)


def _review(receipt: Receipt, given: Collection[str]) -> None:
    """Warns of the receipt's statements that the coordinator no longer gives."""
    # By their texts, since a new key signs everything again.
    texts, dropped = {line.split(" ", 2)[-1] for line in given}, dict[str, None]()
    for line in [line for line in receipt.signed if line not in given]:
        try:
            if (signed := Signed.read(line)).text not in texts and signed.subject != TERMS:
                dropped[str(signed.subject)] = None
        except BadSignatureError:
            _logger.warning("Warning: a statement in the receipt was damaged, and is taken out.")
            receipt.signed.remove(line)
    if dropped:
        _logger.warning(
            f"Warning: the coordinator has signed for {listed(dropped)}, and no longer has that. "
            "Its folder may have been restored from a backup. The receipt keeps the signatures."
        )


def report_signature(receipt: Receipt, lines: list[str], digest: str) -> str | None:
    """The last of the `lines`, which must sign the report with this hash."""
    if not receipt.key:
        return None
    signed = _checked(receipt, line := lines[-1] if lines else "", REPORT)
    if signed.subject != REPORT:
        raise UnprovenError(REPORT, "the coordinator has not signed it")
    if signed.sha256 != digest:
        raise UnprovenError(REPORT, "the coordinator has signed another than it has sent")
    return line


def _checked(receipt: Receipt, line: str, subject: object) -> Signed:
    signed = _read(line, subject)
    if signed.key != receipt.key:
        raise UnprovenError(subject, f"the key {signed.key} has signed it, and not {receipt.key}")
    if (signed.run_id, signed.terms_sha256) != (receipt.run_id, receipt.terms_sha256):
        raise UnprovenError(subject, "the coordinator has signed it for another run or other terms")
    return signed


def _read(line: str, subject: object) -> Signed:
    if not line:
        raise UnprovenError(subject, "the coordinator has not signed it")
    try:
        return Signed.read(line)
    except BadSignatureError as error:
        raise UnprovenError(subject, f"the coordinator's answer is refused, as {error}") from None


def _keep(receipt: Receipt, line: str) -> None:
    if line not in receipt.signed:
        receipt.signed.append(line)
