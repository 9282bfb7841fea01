"""Which code drew a page or a workbook. Only the same edition must give the same bytes."""

import hashlib
from pathlib import Path

from fedgant.common import report, status, wording

PATTERN = "fedgant edition [0-9a-f]{16}"


def edition(*library_versions: str) -> str:
    """A hash of the source, so that no change to it can be left unmarked."""
    here = Path(__file__).parent
    own = sorted(file for file in here.rglob("*") if file.suffix in (".py", ".html", ".css"))
    borrowed = [Path(str(module.__file__)) for module in (report, status, wording)]
    digest = hashlib.sha256(repr(library_versions).encode())
    for file in [*own, *borrowed]:
        digest.update(file.read_bytes())
    return f"fedgant edition {digest.hexdigest()[:16]}"
