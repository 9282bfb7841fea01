"""What the page and the workbook say about which free-rider checks applied."""

from fedgant.common.documents.report import FreeRiderCheck
from fedgant.common.text import counted, listed

_CHECKS = {
    "zero": "Sending no change",
    "resent": "Sending the same file again",
    "copy": "Mixing earlier work",
    "noise": "Sending random noise",
}
_REASONS = {
    "not-measured": "the model had almost stopped changing, or has no layer that suits the check",
    "one-batch": "honest work on only one batch of images repeats itself too",
    "small-head": "the trained part of the model is so small that honest work looks like noise",
    "masked": "secure aggregation lets nobody read a single diff, so taking part earns the credit",
    "adamw": "the AdamW optimizer can make honest work look like noise",
    "sparse": "sparse compression rounds so coarsely that honest work and a copy look alike",
    "private": "differential privacy requires noise in every diff",
}


def describe_check(check: FreeRiderCheck) -> tuple[str, str]:
    """Words what a check catches, and how much it covered. An unknown code is shown as it is."""
    total = check.checked + sum(part.diffs for part in check.skipped)
    sentences = [f"Checked in {check.checked:,} of {counted(total, 'diff')}."]
    sentences += [
        f"Left out or relaxed in {part.diffs:,} from {listed(part.clients)}, because "
        f"{_REASONS.get(part.reason, part.reason)}."
        for part in check.skipped
    ]
    return _CHECKS.get(check.check, check.check), " ".join(sentences)
