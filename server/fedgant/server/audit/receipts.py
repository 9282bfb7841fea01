"""Whether a result is of the run that a client took part in."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from fedgant.common.documents.receipt import Receipt
from fedgant.common.errors import InputError
from fedgant.common.files import file_sha256
from fedgant.server.audit.verify import Verified
from fedgant.server.logic.events import AUDITION
from fedgant.server.logic.state import State

_MAX_BYTES = 1 << 25


def read_receipt(path: Path) -> Receipt:
    """Reads a receipt from its file, or from a client's state folder."""
    file = path / "receipt.json" if path.is_dir() else path
    try:
        with file.open("rb") as content:
            return Receipt.model_validate_json(content.read(_MAX_BYTES))
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a receipt"
        raise InputError(
            f"Cannot read {file}: {cause}. Give the receipt.json from a client's state folder."
        ) from None


def diffs_on_record(state: State, name: str) -> dict[int, str]:
    audition = state.clients[name].audition
    taken = {round_.number: {**round_.excluded, **round_.diffs} for round_ in state.rounds}
    diffs = {number: sent[name].file for number, sent in taken.items() if name in sent}
    return ({AUDITION: audition.file} if audition else {}) | diffs


def receipt_problems(verified: Verified, receipt: Receipt) -> Iterator[str]:
    state, whose = verified.record.state, f"the receipt of {receipt.name!r}"
    if receipt.run_id != (run_id := state.charter.plan.run_id):
        yield f"This is run {run_id!r}, and {whose} is for run {receipt.run_id!r}"
        return
    if not (client := state.clients.get(receipt.name)):
        yield f"The record has no client for {whose}"
        return
    diffs = diffs_on_record(state, receipt.name)
    claims = {
        "The terms": (receipt.terms_sha256, verified.report.terms_sha256),
        "The histogram": (receipt.histogram, list(client.histogram or ())),
        "The sample batch or summary": (receipt.evidence_sha256, client.evidence),
        "model.safetensors": (receipt.model_sha256, state.model),
        "report.json": (receipt.report_sha256, file_sha256(verified.folder.report)),
    }
    for number, digest in receipt.diffs_sha256.items():
        # A stopped run may have dropped the round after its last.
        if state.stopped_after and number == state.stopped_after + 1:
            continue
        subject = f"The diff of round {number}" if number else "The audition"
        claims[subject] = digest, diffs.get(number)
    for subject, (kept, on_record) in claims.items():
        if kept and kept != on_record:
            aside = (
                ", which matches only the run's first result" if subject == "report.json" else ""
            )
            yield f"{subject}: what is here differs from {whose}{aside}"
