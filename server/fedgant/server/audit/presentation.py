"""Whether the page and the workbook show the report, by making them again.

One that says that another edition drew it may differ, but not in its figures or warnings.
"""

import io
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from fedgant.common.files import file_sha256
from fedgant.common.names import FINGERPRINT
from fedgant.server.audit.figures import Figures, page_figures, workbook_figures
from fedgant.server.audit.verify import Verified
from fedgant.server.presentation.advice import ByReader
from fedgant.server.presentation.files import EDITION_PATTERN, edition, signer_of, workbook_edition
from fedgant.server.presentation.page.gallery import gallery_in, is_made_from
from fedgant.server.presentation.page.render import render_page
from fedgant.server.presentation.workbook.render import render_workbook

Soundness = Literal[
    "sound", "sound but for its images", "absent", "of another edition", "changed", "unsigned"
]
"""The last is a page that names a signing key, beside a report that has no signature."""
Content = TypeVar("Content")

_MOST_BYTES = 256 << 20


def check_presentation(verified: Verified) -> dict[Path, Soundness]:
    checks = {verified.folder.page: _check_page, verified.folder.workbook: _check_workbook}

    def verdict(file: Path) -> Soundness:
        if not file.is_file():
            return "absent"
        return checks[file](verified) if file.stat().st_size < _MOST_BYTES else "changed"

    return {file: verdict(file) for file in checks}


def _check_page(verified: Verified) -> Soundness:
    folder = verified.folder
    page = folder.page.read_bytes().decode(errors="replace")
    report, digest = verified.report, file_sha256(folder.report)
    stated, gallery = _edition_in(page), gallery_in(page, verified.record.state)
    if not stated or (gallery and max(gallery.strips) >= len(report.images.classes)):
        return "changed"
    # A result of an earlier release may have been signed after its page was drawn.
    named = {*re.findall(rf'"hash">({FINGERPRINT})<', page)}
    if named - {key := signer_of(folder)}:
        return "changed" if key else "unsigned"
    drawn = render_page(report, digest, gallery, stated, key=key if named else None)
    if page != drawn and stated != edition() and report.date is None:
        drawn = render_page(report, digest, gallery, stated, labels_may_clash=True)
    if page != drawn:
        is_other = stated != edition() and _agree(verified, page_figures, page, drawn)
        return "of another edition" if is_other else "changed"
    if not gallery:
        return "sound"
    if not folder.test_set.is_file():
        return "sound but for its images"
    if is_made_from(gallery, folder.test_set):
        return "sound"
    return "changed" if stated == edition() else "of another edition"


def _check_workbook(verified: Verified) -> Soundness:
    folder = verified.folder
    parts = _parts(folder.workbook.read_bytes())
    if not (stated := _edition_in(parts.get("docProps/core.xml", ""))):
        return "changed"
    report, digest = verified.report, file_sha256(folder.report)
    if parts == (drawn := _parts(render_workbook(report, digest, stated))):
        return "sound"
    is_other = stated != workbook_edition() and _agree(verified, workbook_figures, parts, drawn)
    return "of another edition" if is_other else "changed"


def _agree(
    verified: Verified, read: Callable[[Content], Figures], stated: Content, drawn: Content
) -> bool:
    report = verified.report
    flags = (flag for client in report.clients for flag in client.flags)
    readers = ByReader.of(report)
    required = [file_sha256(verified.folder.report), *report.notes, *flags]
    required += [*readers.model_warnings, *readers.model_notes]
    required += [client.reason for client in report.clients if client.reason]
    try:
        figures = read(stated)
    # html.parser asserts on some malformed declarations, and XML's errors are syntax errors.
    except (AssertionError, LookupError, SyntaxError, ValueError):
        return False
    return figures.agree_with(read(drawn), required)


def _edition_in(text: str) -> str | None:
    return found[0] if (found := re.search(EDITION_PATTERN, text)) else None


def _parts(workbook: bytes) -> dict[str, str]:
    """Unpacks a workbook for comparison, since machines may compress it differently.

    The result is empty if it is not a valid archive.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(workbook)) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > _MOST_BYTES:
                return {}
            parts = {entry.filename: archive.read(entry).decode() for entry in entries}
    # Each way of compressing has its own error.
    except Exception:
        return {}
    return parts if len(parts) == len(entries) else {}
