"""The copy of a result that is safe to hand out."""

import shutil
import uuid
from pathlib import Path

from fedgant.common.errors import InputError
from fedgant.common.files import rename_durably
from fedgant.server.audit.verify import Verified, verify_arithmetic
from fedgant.server.presentation.files import gallery_of, present_again
from fedgant.server.presentation.page.gallery import Gallery
from fedgant.server.report.files import public_files
from fedgant.server.storage.folders import ResultsFolder


def check_target(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Give a new or empty folder for the export.")


def exported_gallery(verified: Verified) -> Gallery | None:
    gallery = gallery_of(verified.folder)
    return gallery if gallery and not gallery.is_confidential else None


def export(verified: Verified, gallery: Gallery | None, target: Path) -> None:
    """Writes a copy of a verified result that is safe to hand out.

    It copies a fixed list of files and draws the rest anew, so that nothing else is included.
    """
    source, target = verified.folder, target.resolve()
    # An existing target may be a mount point, which cannot be replaced or written beside.
    draft = (target if target.exists() else target.parent) / f"export-{uuid.uuid4().hex}.partial"
    signature = [source.signature] if source.signature.exists() else []
    try:
        for file in {*source.results, *public_files(source, verified.record), *signature}:
            copy = draft / source.name_of(file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        verify_arithmetic(ResultsFolder(draft))
        present_again(ResultsFolder(draft), gallery)
        if target.exists():
            for entry in list(draft.iterdir()):
                entry.rename(target / entry.name)
        else:
            rename_durably(draft, target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
