"""Which files are DICOM images, and whose. pydicom is imported only once a file is one."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fedgant.common import logs
from fedgant.common.data.picture_names import DICOM_SUFFIXES, SUFFIXES
from fedgant.common.data.pixels import PixelError
from fedgant.common.text import counted, listed

_logger = logs.get_logger(__name__)

_OLD_START = re.compile(rb"[\x02\x08]\0[\0-\x16]\0|\0\x08\0[\0-\x16]")
"""An older file lacks the standard's mark, and begins with one of the first tags."""
_PLACEHOLDER = re.compile(
    r"(anon|anonym|anonymous|anonymi[sz]ed|deidentified|redacted|removed|unknown|none|null|na|no"
    r"|patient|name|id)*"
)


def is_dicom(file: Path) -> bool:
    """Judges by the first bytes. A file that is named as an ordinary picture is not opened."""
    if file.name.lower().endswith(SUFFIXES):
        return False
    return has_mark(file) or bool(_OLD_START.match(_head(file)))


def has_mark(file: Path) -> bool:
    return _head(file)[128:] == b"DICM"


def is_image(file: Path) -> bool:
    """Whether a DICOM file is meant to be an image. A damaged one is, so that decoding names it."""
    from fedgant.common.data import dicom_files

    try:
        return dicom_files.is_image(file)
    except PixelError:
        return has_mark(file) or file.suffix.lower() in DICOM_SUFFIXES


def patients_of(files: Sequence[Path]) -> Sequence[str]:
    """Names each file's patient, for `group_numbers` alone. It is blank if nothing says.

    Where an anonymiser has emptied the patient ID, or made it the same in all files, the patient's
    name stands in for it, and failing that the study.
    """
    marks = {number: _marks(file) for number, file in enumerate(files) if is_dicom(file)}
    marks = {number: found for number, found in marks.items() if found}
    patients = [""] * len(files)
    for kind, prefix in enumerate(("", "name ", "study ")):
        if len(marks) > 1 and len({found[kind] for found in marks.values()}) == 1:
            continue
        for number, found in marks.items():
            if not patients[number] and not _is_placeholder(found[kind]):
                patients[number] = prefix + found[kind]
    # Names do as well as IDs, unless a patient could be known by one here and by the other there.
    by_id = {n for n in marks if patients[n] and patients[n] == marks[n][0]}
    sure = by_id or {n for n in marks if patients[n] == f"name {marks[n][1]}"}
    if unsure := [number for number in marks if number not in sure]:
        kept = "Only those with one name, or else of one study, are kept together"
        if not any(patients[number] for number in unsure):
            kept = "Each is taken as a patient of its own"
        _logger.warning(
            f"Warning: in {counted(len(unsure), 'DICOM file')} "
            f"({listed((str(files[number]) for number in unsure), most=3)}), the patient ID is "
            f"missing, a placeholder or the same throughout. {kept}, so a patient may be both "
            "trained and tested on. To prevent that, list the files in a table with a patient "
            "column."
        )
    return patients


def _head(file: Path) -> bytes:
    with suppress(OSError, ValueError):
        if file.is_file():
            with file.open("rb") as stream:
                return stream.read(132)
    return b""


def _marks(file: Path) -> tuple[str, ...]:
    from fedgant.common.data import dicom_files

    try:
        return dicom_files.patient_and_study(file)
    except PixelError:
        return ()  # Decoding will name it.


def _is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", text[:64].lower())))
