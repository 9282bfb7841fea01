"""`fedgant verify`, and `fedgant export`, which verifies what it copies."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedgant.cli.hosting.jobs import coordinator_threads
from fedgant.cli.output.terminal import say
from fedgant.cli.score import compare_with_first
from fedgant.cli.signatures import REMEDY, Document, Signatures, other_reports
from fedgant.common.config.user_code import is_factory
from fedgant.common.documents.receipt import Receipt
from fedgant.common.errors import InputError
from fedgant.common.files import file_sha256
from fedgant.common.text import counted, listed
from fedgant.server.audit import export, receipts, sources
from fedgant.server.audit.presentation import check_presentation
from fedgant.server.audit.rerun import Rerun, rerun
from fedgant.server.audit.trust import images_on_trust, taken_on_trust
from fedgant.server.audit.verify import MismatchError, Verified, require_none, verify_arithmetic
from fedgant.server.presentation.files import signer_of
from fedgant.server.presentation.free_riders import describe_check
from fedgant.server.report.build import scored_event
from fedgant.server.startup.initial_model import rebuild_model
from fedgant.server.storage.folders import ResultsFolder, RunFolder


def verify_folder(
    path: Path,
    receipt_paths: Sequence[Path],
    model: str | None,
    reports: Sequence[Path] = (),
    key: str | None = None,
) -> None:
    kept = [receipts.read_receipt(receipt) for receipt in receipt_paths]
    documents = [Document.of_result(result := ResultsFolder(path)), *other_reports(reports)]
    signatures = Signatures([*documents, *map(Document.of_receipt, receipt_paths, kept)], key)
    signatures.raise_if_cheated()
    verified = _check_evidence(path)
    for receipt in kept:
        _check_receipt(verified.in_full, receipt, kept)
    found = _check_logits(verified, model)
    signatures.require_sound()
    unchecked = [*_unconfirmed_generator(verified, found), *_check_presentation(verified)]
    signatures.describe()
    is_signed = signatures.sign(result.report)
    if signatures.are_apart or (signatures.exist and not is_signed):
        unchecked.append(result.signature)
    _name_trusted(taken_on_trust(verified.in_full, found, kept))
    for other in RunFolder(path).rescorings():
        say()
        found = _check_logits(later := _check_evidence(other.path), model)
        unchecked += [*_unconfirmed_generator(later, found), *_check_presentation(later)]
        _name_trusted(
            list(images_on_trust(found))
            if later.in_full.logits and not later.record.scoring.retrains
            else []
        )
    verdict = "Verified" if verified.report.official else "Verified as an UNOFFICIAL result"
    if unchecked:
        verdict += f", APART FROM {listed(map(str, unchecked))}"
    proven = "the arithmetic and who has signed it" if is_signed else "the arithmetic"
    say(f"{verdict}. This proves {proven}, and not that the coordinator was honest.", "bold")


def _check_evidence(path: Path) -> Verified:
    verified = verify_arithmetic(ResultsFolder(path))
    report, run = verified.report, RunFolder.holding(path)
    if run:
        require_none(path, sources.store_problems(verified, run))
    kind = "official" if report.official else "UNOFFICIAL"
    say(f"{path} holds an {kind} result of run {report.run_id}.")
    say(f"Its report has the SHA-256 {file_sha256(verified.folder.report)}")
    say(
        f"The figures of {counted(len(report.clients), 'client')} and "
        f"{counted(len(report.rounds), 'round')} follow from the evidence."
    )
    for amendment in report.amendments:
        say(f"{amendment.at}  {amendment.describe()}")
    if verified.whole:
        say(f"So does {verified.whole.folder.report}, which has the class counts that it hides.")
    elif verified.record.stated:
        say(
            "This run hides class counts, so the evidence has no figure on a client's images. A "
            "receipt's class counts and held-out tests can be checked only in the run's folder."
        )
    if run and run.path != path and (first := run.store.load().scores):
        moved = compare_with_first(first, scored_event(report, is_scored=True))
        say(f"This is a later result, and the first is the one to pay by. {moved}", "yellow")
    if verified.unstated_checks:
        say(
            "The report does not say which free-rider checks applied. An older version of fedgant "
            "may have written it, or they were removed. The evidence gives these:"
        )
        for catches, coverage in map(describe_check, verified.unstated_checks):
            say(f"  {catches}. {coverage}")
    return verified


def _name_trusted(inputs: Sequence[str]) -> None:
    if inputs:
        say("The shares also rest on the following, which is TAKEN ON TRUST:", "yellow")
    for line in inputs:
        say(f"  - {line}")


def _check_logits(verified: Verified, model: str | None) -> Rerun | None:
    verified = verified.in_full
    plan, folder = verified.record.charter.plan, verified.folder
    if not verified.logits:
        return None
    if not (run := RunFolder.holding(folder.path)):
        say("The logits were not checked against the models, which an export leaves out.")
        return None
    if run.is_purged:
        say("The logits were not checked against the models, which `fedgant purge` has deleted.")
        return None
    # A folder from somebody else must not choose what is imported.
    if not model and is_factory(plan.model):
        say(
            f"The logits were not checked against the models. For that, get the code of "
            f"{plan.model!r} and name it with: fedgant verify {folder.path} --model MODULE:FUNCTION"
        )
        return None
    try:
        device = torch.device("cpu")
        classifier = rebuild_model(model or plan.model, plan.images, folder.model, device)
    except InputError as error:
        if model:
            raise
        say(f"The logits were not checked against the models. {error}")
        return None
    say("Running the models again, which takes about as long as scoring on a CPU.")
    torch.set_num_threads(coordinator_threads(verified.record.charter.settings))
    found = rerun(verified, classifier, run)
    is_remade = found.is_regenerated and not found.retrained
    images = "test images that were made again" if is_remade else "the stored test images"
    say(
        f"Run here on {images}, the models give shares within {100 * found.moved:.2f} points of "
        "the report's."
    )
    return found


def _unconfirmed_generator(verified: Verified, found: Rerun | None) -> list[Path]:
    return [verified.folder.generator] if found and found.retrained else []


def _check_presentation(verified: Verified) -> list[Path]:
    """Checks the page and the workbook, and returns those that exist but could not be checked."""
    path, verdicts = verified.folder.path, check_presentation(verified)
    remedy = f"This makes it anew: fedgant report {path}"
    if "unsigned" in verdicts.values():
        require_none(
            path, [f"report.sig is missing, and the page says that it is signed. {REMEDY}"]
        )
    changed = (file.name for file, verdict in verdicts.items() if verdict == "changed")
    require_none(
        path, (f"{n} has changed: it is not what the report gives. {remedy}" for n in changed)
    )
    words = {
        "sound": "shows the report's figures.",
        "sound but for its images": "shows the report's figures. Its generated images were not "
        "checked, since an export leaves out the test set.",
        "absent": f"is not there. {remedy}",
        "of another edition": "was NOT CHECKED in full, so do not sign it. It says that another "
        "version of fedgant or its libraries made it. Its text has the report's figures, but it "
        f"could be made to show others. {remedy}",
    }
    unchecked = [file for file, verdict in verdicts.items() if verdict == "of another edition"]
    for file, verdict in verdicts.items():
        say(f"{file.name} {words[verdict]}", "yellow" if file in unchecked else None)
    return unchecked


def _check_receipt(verified: Verified, receipt: Receipt, given: Sequence[Receipt]) -> None:
    state = verified.record.state
    if receipts.is_replaced(state, receipt, given):
        say(
            f"A receipt of {receipt.name} is from before the audition that counts, and is left out."
        )
        return
    if receipts.came_after_the_rounds(verified, receipt):
        say(f"{receipt.name} sent nothing, and has no share. Its receipt holds this very report.")
        return
    if problems := list(receipts.receipt_problems(verified, receipt, given)):
        caveat = "This rests on the receipt's own word. No signature proves it to a third party."
        raise MismatchError(verified.folder.path, [caveat, *problems])
    on_record = receipts.diffs_on_record(state, receipt.name)
    covered = len(on_record) - len(receipts.diffs_without_receipt(state, receipt.name, [receipt]))
    report = "this very report" if receipt.report_sha256 else "no report, since it collected none"
    retrained = ""
    if state.retraining and not receipts.retraining_without_receipt(state, receipt.name, [receipt]):
        retrained = " its solo models, its reports on the retrained ones,"
    amendments = ""
    if state.amendments:
        made = counted(len(state.amendments), "amendment")
        amendments = f" {len(receipt.amendments or ())} of the {made},"
    say(
        f"The receipt of {receipt.name} agrees. It covers the terms,{amendments} {covered} "
        f"of its {counted(len(on_record), 'diff')} on record,{retrained} and {report}."
    )


def export_folder(path: Path, target: Path) -> None:
    export.check_target(target)
    _check_logits(verified := _check_evidence(path), None)
    signatures = Signatures([Document.of_result(verified.folder)], None)
    signatures.require_sound()
    gallery = export.exported_gallery(verified)
    export.export(verified, gallery, target)
    if gallery:
        say("The export holds no secret and no client's model.")
        say("Its page shows a few generated images, since no client shared images of its own.")
    else:
        say("The export holds no secret, no image, shared or generated, and no client's model.")
    if verified.record.stated:
        say("Nor does it hold a client's class counts, or the tests that would show them.")
    if key := signer_of(verified.folder):
        say(f"Its report is signed with the key {key}")
    else:
        remedy = f" {REMEDY}" * RunFolder(path).key_fingerprint.exists()
        say(f"Its report is UNSIGNED, so it proves nothing to a third party.{remedy}", "yellow")
    say(f"The page to read and sign is {ResultsFolder(target).page}")
    say(f"Exported to {target}. Anyone can check it with: fedgant verify {target}", "bold")
