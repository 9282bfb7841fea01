"""Writing the files that show a report to people: the page, the workbook and the curves."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedgant.common import text
from fedgant.common.documents import report, status
from fedgant.common.documents.report import Report, read_report
from fedgant.common.errors import FedgantError, explained
from fedgant.common.files import file_sha256, write_atomically
from fedgant.common.text import printable
from fedgant.server.presentation.curve_images import curve_image
from fedgant.server.presentation.curves import ACCURACY, LOSS
from fedgant.server.presentation.page.charts import line_chart
from fedgant.server.presentation.page.gallery import Gallery, make_gallery
from fedgant.server.presentation.page.render import render_page
from fedgant.server.presentation.workbook.render import render_workbook, workbook_edition
from fedgant.server.storage.folders import ResultsFolder, RunFolder


def present(folder: ResultsFolder, gallery: Gallery | None) -> None:
    """Writes them all from report.json, which may be anybody's."""
    with _drawing(folder):
        report = read_report(folder.report)
        _write_page(folder, report, gallery)
        workbook = render_workbook(report, file_sha256(folder.report), workbook_edition())
        write_atomically(folder.workbook, workbook)
        for measure, file in ((ACCURACY, folder.accuracy_curve), (LOSS, folder.loss_curve)):
            if chart := line_chart(measure, report.rounds):
                write_atomically(file, curve_image(chart))


def gallery_of(folder: ResultsFolder) -> Gallery | None:
    """Only a run folder has the generated images."""
    if not (folder.test_set.is_file() and (run := RunFolder.holding(folder.path))):
        return None
    with _drawing(folder):
        return make_gallery(folder.test_set, run.store.load())


def present_or_warn(folder: ResultsFolder) -> None:
    """For a result that is safely written, and must not fail for the sake of a drawing."""
    with _warning_of_failure():
        present(folder, gallery_of(folder))


def write_page_or_warn(path: Path) -> Path | None:
    """The page alone, for a client that has just saved its report.json in `path`."""
    folder = ResultsFolder(path)
    with _warning_of_failure(), _drawing(folder):
        _write_page(folder, read_report(folder.report), None)
        return folder.page
    return None


def _write_page(folder: ResultsFolder, report: Report, gallery: Gallery | None) -> None:
    page = render_page(report, file_sha256(folder.report), gallery, edition())
    write_atomically(folder.page, page.encode())


@contextmanager
def _drawing(folder: ResultsFolder) -> Iterator[None]:
    try:
        yield
    # A report of the right shape can still hold figures that no library will draw.
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        failure = FedgantError(f"Cannot draw the result in {folder.path} ({cause:.200}).")
        raise explained(error) or failure from None


@contextmanager
def _warning_of_failure() -> Iterator[None]:
    try:
        yield
    except FedgantError as error:
        advice = "The result is safe, and `fedgant report` on its folder draws it again."
        logging.getLogger("fedgant").warning(printable(f"Warning: {error} {advice}"))


PATTERN = "fedgant edition [0-9a-f]{16}"


def edition(*library_versions: str) -> str:
    """A hash of the source, so that no change to it can be left unmarked."""
    here = Path(__file__).parent
    own = sorted(file for file in here.rglob("*") if file.suffix in (".py", ".html", ".css"))
    borrowed = [Path(str(module.__file__)) for module in (report, status, text)]
    digest = hashlib.sha256(repr(library_versions).encode())
    for file in [*own, *borrowed]:
        digest.update(file.read_bytes())
    return f"fedgant edition {digest.hexdigest()[:16]}"
