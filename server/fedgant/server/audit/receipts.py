"""Whether a result is of the run that a client took part in."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedgant.common.documents.receipt import AUDITION_TEST, FINAL_TEST, Receipt
from fedgant.common.documents.receipt_file import load_receipt
from fedgant.common.documents.strict_json import RepeatedKeyError
from fedgant.common.errors import InputError
from fedgant.common.files import file_sha256, sha256
from fedgant.server.audit.differences import differences
from fedgant.server.audit.verify import Verified
from fedgant.server.logic.events import AUDITION
from fedgant.server.logic.state import State
from fedgant.server.scoring.bundle_reports import tested_bundles


def receipt_file(path: Path) -> Path:
    return path / "receipt.json" if path.is_dir() else path


def read_receipt(path: Path) -> Receipt:
    """Reads a receipt from its file, or from a client's state folder."""
    file = receipt_file(path)
    try:
        receipt = load_receipt(file)
        if sha256(receipt.terms.encode()) == receipt.terms_sha256:
            return receipt
        cause = "its terms have changed, since they do not have their hash"
    except OSError as error:
        cause = str(error.strerror)
    except RepeatedKeyError as error:
        cause = str(error)
    except ValueError:
        cause = "it is not a receipt"
    raise InputError(
        f"Cannot read {file}: {cause}. Give the receipt.json from a client's state folder."
    )


def diffs_on_record(state: State, name: str) -> dict[int, str]:
    audition = state.clients[name].audition
    taken = {round_.number: {**round_.excluded, **round_.diffs} for round_ in state.rounds}
    diffs = {number: sent[name].file for number, sent in taken.items() if name in sent}
    return ({AUDITION: audition.file} if audition else {}) | diffs


def diffs_without_receipt(state: State, name: str, receipts: Sequence[Receipt]) -> list[int]:
    """The rounds that took a diff from this client which none of these receipts holds."""
    own = [receipt for receipt in receipts if receipt.name == name]
    return [
        number
        for number, file in diffs_on_record(state, name).items()
        if not any(file in (r.diffs_sha256.get(number), *r.sent.get(number, ())) for r in own)
    ]


def is_replaced(state: State, receipt: Receipt, given: Sequence[Receipt]) -> bool:
    """Whether its client began again before round 1 in another state folder, as with other data."""
    client = state.clients.get(receipt.name)
    if not client or receipt.run_id != state.charter.plan.run_id:
        return False

    def holds_the_first_model(one: Receipt) -> bool:
        if client.audition:
            return AUDITION not in diffs_without_receipt(state, client.name, [one])
        return one.name == client.name and client.solos.get(0) in one.solos.get(0, ())

    rounds = {*receipt.sent, *receipt.diffs_sha256} - {AUDITION}
    went_on = receipt.model_sha256 or rounds or receipt.fold_reports
    holders = [*filter(holds_the_first_model, given)]
    same_terms = any(holder.terms == receipt.terms for holder in holders)
    return not went_on and same_terms and receipt not in holders


def came_after_the_rounds(verified: Verified, receipt: Receipt) -> bool:
    """Whether its client only collected this report, having joined when the record was closed."""
    has_sent = (
        receipt.sent
        or receipt.solos
        or receipt.diffs_sha256
        or receipt.histogram
        or receipt.evidence_sha256
    )
    is_listed = receipt.name in verified.record.state.clients
    has_report = receipt.report_sha256 == file_sha256(verified.folder.report)
    return has_report and not (has_sent or is_listed)


def receipt_problems(
    verified: Verified, receipt: Receipt, given: Sequence[Receipt]
) -> Iterator[str]:
    """Checks one of the `given` receipts. A client that changed its state folder has several."""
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
        "The number of images": (receipt.samples, client.samples),
        "The histogram": (receipt.histogram, list(client.histogram or ())),
        "The sample batch or summary": (receipt.evidence_sha256, client.evidence),
        "The kind of evidence": (receipt.evidence, client.choice and client.choice.evidence),
        "The privacy budget": (receipt.privacy, client.spending),
        "The class weights": (receipt.class_weights, list(verified.report.class_weights or ())),
        "model.safetensors": (receipt.model_sha256, verified.record.model_sha256),
        "report.json": (receipt.report_sha256, file_sha256(verified.folder.report)),
    }
    if verified.record.stated:
        del claims["The histogram"]
    # A stopped run may have dropped the round after its last.
    dropped = state.stopped_after and state.stopped_after + 1
    for number, digest in receipt.diffs_sha256.items():
        if number != dropped:
            subject = f"The diff of round {number}" if number else "The audition"
            claims[subject] = digest, diffs.get(number)
    for subject, (kept, on_record) in claims.items():
        if kept and kept != on_record:
            aside = (
                ", which matches only the run's first result" if subject == "report.json" else ""
            )
            yield f"{subject}: what is here differs from {whose}{aside}"
    yield from (f"{line}, and {whose} says otherwise" for line in _other_tests(verified, receipt))
    yield from _other_retraining(state, receipt, given)
    yield from _other_amendments(state, receipt)
    if (
        receipt.report_sha256 == file_sha256(verified.folder.report)
        and not verified.report.official
    ):
        yield f"{receipt.name} was sent this report as the run's result, and it is unofficial"
    picked = {round_.number for round_ in state.rounds if receipt.name in round_.picked}
    for number in sorted({*receipt.sent, *receipt.diffs_sha256} - picked - {AUDITION, dropped}):
        yield f"Round {number} did not pick {receipt.name}, and {whose} says that it did"
    for number in diffs_without_receipt(state, receipt.name, given):
        if _was_kept_throughout(receipt, number):
            yield (
                f"Round {number} has a diff that {whose} says was never sent. If {receipt.name} "
                "also ran with another state folder, give that receipt too"
            )


def _other_amendments(state: State, receipt: Receipt) -> Iterator[str]:
    """A client hears of each amendment no later than of its next task."""
    if (heard := receipt.amendments) is None:
        return
    for number, told in enumerate(heard):
        if state.amendments[number : number + 1] != (told,):
            yield f"The record lacks what {receipt.name} was told: {told.describe()}"
            return
    latest = max(receipt.sent, default=0)
    for made in state.amendments[len(heard) :]:
        if receipt.report_sha256 or made.round < latest:
            yield f"The record has what {receipt.name} was never told: {made.describe()}"


def _other_tests(verified: Verified, receipt: Receipt) -> Iterator[str]:
    """Words each figure on the client's held-out images that is not the one that it found."""
    report, name = verified.report, receipt.name
    stated = {str(round_.round): round_.held_out_by_site.get(name) for round_ in report.rounds}
    if (figures := report.evaluation) and (site := figures.sites.get(name)):
        for key, metrics in ((AUDITION_TEST, site.alone), (FINAL_TEST, site.joint)):
            stated[key] = metrics.value(figures.metric) if metrics else None
    for key, tested in receipt.tested.items():
        if None not in (stated.get(key), tested.value) and any(
            differences(stated[key], tested.value)
        ):
            model = f"the model of round {key}" if key.isdecimal() else f"the {key} model"
            yield f"The report gives {model} {stated[key]:.3f} on the held-out images of {name}"


def retraining_without_receipt(state: State, name: str, receipts: Sequence[Receipt]) -> list[str]:
    """Words each solo model and report of this client on record that no receipt holds."""
    own = [receipt for receipt in receipts if receipt.name == name]
    lacking = [
        f"solo model of fold {fold + 1}"
        for fold, file in state.clients[name].solos.items()
        if not any(file in receipt.solos.get(fold, ()) for receipt in own)
    ]
    for bundle in (bundle for bundle in tested_bundles(state) if name in bundle.files):
        kept = (r.fold_reports[bundle.number] for r in own if bundle.number in r.fold_reports)
        if not any(bundle.files[name] in reports.sent for reports in kept):
            lacking.append(f"report on bundle {bundle.number}")
    return lacking


def _other_retraining(state: State, receipt: Receipt, given: Sequence[Receipt]) -> Iterator[str]:
    name, bundles = receipt.name, state.retraining.bundles if state.retraining else ()
    # A receipt that goes from the first solo model to the result has seen all that was sent.
    is_whole = 0 in receipt.solos and receipt.report_sha256
    asked = {f"report on bundle {number}" for number in receipt.fold_reports}
    for part in retraining_without_receipt(state, name, given):
        if is_whole or part in asked:
            yield (
                f"The receipt of {name!r} does not hold its {part}. If it also ran with another "
                "state folder, give that receipt too"
            )
    for number, reports in receipt.fold_reports.items():
        bundle = bundles[number - 1] if 0 < number <= len(bundles) else None
        if not bundle or bundle.file != reports.bundle_sha256:
            yield f"Bundle {number} is not the one that {name} was asked to test"
        elif reports.is_taken and name not in bundle.files:
            yield f"The record lacks the report on bundle {number}, which was taken from {name}"


def _was_kept_throughout(receipt: Receipt, number: int) -> bool:
    """Whether the receipt goes from before this round to after it."""
    is_later = receipt.model_sha256 or any(number < asked for asked in receipt.sent)
    return bool(is_later) and any(asked < number for asked in receipt.sent)
