"""`fedgant verify`, and `fedgant export`, which verifies what it copies."""

from collections.abc import Sequence
from pathlib import Path

import torch

from fedgant.cli.output.terminal import say
from fedgant.common.config.user_code import is_factory
from fedgant.common.documents.receipt import Receipt
from fedgant.common.errors import InputError
from fedgant.common.files import file_sha256
from fedgant.common.text import counted, listed
from fedgant.server.audit import export, receipts, sources
from fedgant.server.audit.presentation import check_presentation
from fedgant.server.audit.rerun import rerun
from fedgant.server.audit.verify import Verified, require_none, verify_arithmetic
from fedgant.server.presentation.free_riders import describe_check
from fedgant.server.startup.initial_model import rebuild_model
from fedgant.server.storage.folders import ResultsFolder, RunFolder


def verify_folder(path: Path, receipt_paths: Sequence[Path], model: str | None) -> None:
    kept = [receipts.read_receipt(receipt) for receipt in receipt_paths]
    verified = verify_result(path, model)
    for receipt in kept:
        _check_receipt(verified, receipt)
    unchecked, reworded = _check_presentation(verified), len(verified.reworded)
    for other in RunFolder(path).rescorings():
        say()
        unchecked += _check_presentation(later := verify_result(other.path, model))
        reworded += len(later.reworded)
    verdict = f"Verified, APART FROM {listed(map(str, unchecked))}" if unchecked else "Verified"
    say(
        f"{verdict}. {_rewording_advice(reworded)}This proves the arithmetic, and not that the "
        "coordinator was honest.",
        "bold",
    )


def verify_result(path: Path, model: str | None) -> Verified:
    verified = verify_arithmetic(ResultsFolder(path))
    report, run = verified.report, RunFolder.holding(path)
    if run:
        require_none(path, sources.store_problems(verified, run))
    kind = "official" if report.official else "UNOFFICIAL"
    say(f"{path} holds an {kind} result of run {report.run_id}. No evidence has changed.")
    say(f"Its report has the SHA-256 {file_sha256(verified.folder.report)}")
    say(
        f"The figures of {counted(len(report.clients), 'client')} and "
        f"{counted(len(report.rounds), 'round')} follow from the evidence."
    )
    if verified.reworded:
        say(
            f"The report has other words for {counted(len(verified.reworded), 'warning')}. Another "
            "version of fedgant may have written them, or they were edited. Go by these:",
            "yellow",
        )
        for line in verified.reworded:
            say(f"  {line}", "yellow")
    if verified.unstated_checks:
        say(
            "The report does not say which free-rider checks applied. An older version of fedgant "
            "may have written it, or they were removed. The evidence gives these:"
        )
        for catches, coverage in map(describe_check, verified.unstated_checks):
            say(f"  {catches}. {coverage}")
    if verified.logits:
        say(_check_logits(verified, model, run))
    return verified


def _rewording_advice(warnings: int) -> str:
    """For the last lines of the output, since a forger could have chosen the other words."""
    if not warnings:
        return ""
    return (
        f"READ the {counted(warnings, 'warning')} printed above, which the page words otherwise. "
    )


def _check_logits(verified: Verified, model: str | None, run: RunFolder | None) -> str:
    plan, folder = verified.record.charter.plan, verified.folder
    if not run:
        return "The logits were not checked against the models, which an export leaves out."
    # A folder from somebody else must not choose what is imported.
    if not model and is_factory(plan.model):
        return (
            f"The logits were not checked against the models. For that, get the code of "
            f"{plan.model!r} and name it with: fedgant verify {folder.path} --model MODULE:FUNCTION"
        )
    try:
        device = torch.device("cpu")
        classifier = rebuild_model(model or plan.model, plan.images, folder.model, device)
    except InputError as error:
        if model:
            raise
        return f"The logits were not checked against the models. {error}"
    found = rerun(verified, classifier, run)
    return (
        "The logits on the generated images are those of the joint and the clients' models. Run "
        f"here, the models give shares within {100 * found.moved:.2f} points of the report's."
    )


def _check_presentation(verified: Verified) -> list[Path]:
    """Checks the page and the workbook, and returns those that exist but could not be checked."""
    path, verdicts = verified.folder.path, check_presentation(verified)
    remedy = f"This makes it anew: fedgant report {path}"
    changed = (file.name for file, verdict in verdicts.items() if verdict == "changed")
    require_none(
        path, (f"{n} has changed: it is not what the report gives. {remedy}" for n in changed)
    )
    words = {
        "sound": "shows the report's figures.",
        "sound but for its images": "shows the report's figures. Its generated images were not "
        "checked, since an export leaves out the test set.",
        "absent": f"is not there. {remedy}",
        "of another edition": "was NOT CHECKED, so do not sign it. It says that another version of "
        f"fedgant or its libraries made it. {remedy}",
    }
    unchecked = [file for file, verdict in verdicts.items() if verdict == "of another edition"]
    for file, verdict in verdicts.items():
        say(f"{file.name} {words[verdict]}", "yellow" if file in unchecked else None)
    return unchecked


def _check_receipt(verified: Verified, receipt: Receipt) -> None:
    require_none(verified.folder.path, receipts.receipt_problems(verified, receipt))
    on_record = receipts.diffs_on_record(verified.record.state, receipt.name)
    covered = receipt.diffs_sha256.keys() & on_record.keys()
    report = "this very report" if receipt.report_sha256 else "no report, since it collected none"
    say(
        f"The receipt of {receipt.name} agrees. It covers the terms, {len(covered)} "
        f"of its {counted(len(on_record), 'diff')} on record, and {report}."
    )


def export_folder(path: Path, target: Path) -> None:
    export.check_target(target)
    verified = verify_result(path, None)
    gallery = export.exported_gallery(verified)
    export.export(verified, gallery, target)
    if gallery:
        say("The export holds no secret and no client's model.")
        say("Its page shows a few generated images, since no client shared images of its own.")
    else:
        say("The export holds no secret, no image, shared or generated, and no client's model.")
    advice = _rewording_advice(len(verified.reworded))
    say(f"{advice}The page to read and sign is {ResultsFolder(target).page}")
    say(f"Exported to {target}. Anyone can check it with: fedgant verify {target}", "bold")
