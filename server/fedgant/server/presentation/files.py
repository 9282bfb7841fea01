"""Writing the files that show a report to people: the page, the workbook and the curves."""

import hashlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xlsxwriter

from fedgant.common import logs, metrics, text
from fedgant.common.documents import amendment, evaluation, report, status
from fedgant.common.documents.report import Report, read_report
from fedgant.common.documents.statement import BadSignatureError, read_report_signature
from fedgant.common.documents.status import added_curves
from fedgant.common.errors import FedgantError, explained
from fedgant.common.files import file_sha256, write_atomically
from fedgant.common.metrics import METRICS, ChosenMetric, Metric
from fedgant.server.logic.state import State
from fedgant.server.presentation.page.gallery import Gallery, make_gallery
from fedgant.server.presentation.page.render import render_page
from fedgant.server.presentation.quality import Quality
from fedgant.server.presentation.workbook.render import render_workbook
from fedgant.server.storage.folders import ResultsFolder, RunFolder

_logger = logs.get_logger(__name__)


EDITION_PATTERN = "fedgant edition [0-9a-f]{16}"


def present(
    folder: ResultsFolder,
    report: Report,
    report_sha256: str,
    gallery: Gallery | None,
    key: str | None,
) -> None:
    with _drawing(folder):
        _write_page(folder, report, report_sha256, gallery, key)
        write_atomically(
            folder.workbook, render_workbook(report, report_sha256, workbook_edition())
        )
        _write_curves(folder, report)


def present_again(folder: ResultsFolder, gallery: Gallery | None) -> None:
    """Draws the page, workbook and curves from the folder's report.json, which may be anybody's."""
    present(
        folder, read_report(folder.report), file_sha256(folder.report), gallery, signer_of(folder)
    )


def signer_of(folder: ResultsFolder) -> str | None:
    """The fingerprint of the key that has signed this very report, if any has."""
    with suppress(BadSignatureError):
        signed = read_report_signature(folder.signature)
        if signed and signed.sha256 == file_sha256(folder.report):
            return signed.key
    return None


def _write_curves(folder: ResultsFolder, report: Report) -> None:
    # A client draws only the page, and need not wait for matplotlib.
    from fedgant.server.presentation.plots import encode_figure, plot_metric

    quality = Quality.of(report)
    files: dict[Path, Metric | ChosenMetric] = {folder.curves(m): m for m in METRICS}
    if quality and added_curves(quality.metric, report.rounds):
        files[folder.evaluation_curves] = quality.metric
    kept, sites = quality.kept_round if quality else None, [c.name for c in report.clients]
    with warnings.catch_warnings():
        # A client's name may have letters that no font here has. The page shows them.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        for file, metric in files.items():
            if figure := plot_metric(metric, report.rounds, kept, sites):
                write_atomically(file, encode_figure(figure, "png"))


def gallery_of(folder: ResultsFolder) -> Gallery | None:
    """The generated images for the page. Only a run folder has them."""
    run = RunFolder.holding(folder.path)
    return _gallery(folder, run.store.load()) if run else None


def present_or_warn(
    folder: ResultsFolder, report: Report, report_sha256: str, state: State, key: str | None
) -> None:
    """Draws a result that is already written. If drawing fails, it only logs a warning."""
    with _warning_of_failure():
        present(folder, report, report_sha256, _gallery(folder, state), key)


def write_page_or_warn(path: Path) -> Path | None:
    """Writes only the page, for a client that has just saved its report.json in `path`.

    If that fails, it logs a warning and returns None.
    """
    folder = ResultsFolder(path)
    with _warning_of_failure(), _drawing(folder):
        _write_page(
            folder, read_report(folder.report), file_sha256(folder.report), None, signer_of(folder)
        )
        return folder.page
    return None


def members_page(folder: ResultsFolder, report: Report, report_sha256: str) -> str:
    """The page without generated images, which can look much like the clients' own."""
    with _drawing(folder):
        return render_page(report, report_sha256, None, edition(), key=signer_of(folder))


def remove_images_from_page(folder: ResultsFolder) -> None:
    """Draws the page again without generated images. One that cannot be drawn is deleted."""
    if not write_page_or_warn(folder.path):
        folder.page.unlink()


def _gallery(folder: ResultsFolder, state: State) -> Gallery | None:
    # Where class counts are hidden, the page is the members' own, and says nothing of the images.
    if not (folder.test_set.is_file() and state.settings.privacy.show_class_counts):
        return None
    # It is opened here since safetensors calls a file that this user may not read missing.
    with _drawing(folder), folder.test_set.open("rb"):
        return make_gallery(folder.test_set, state)


def _write_page(
    folder: ResultsFolder,
    report: Report,
    report_sha256: str,
    gallery: Gallery | None,
    key: str | None,
) -> None:
    page = render_page(report, report_sha256, gallery, edition(), key=key).encode()
    write_atomically(folder.page, page, secret=bool(gallery and gallery.is_confidential))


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
        _logger.error(f"Warning: {error} {advice}")


def edition(*library_versions: str) -> str:
    """Identifies the code that draws a page. Only the same edition must give the same bytes.

    It is a hash of the source, so that every change to the source gives a new edition.
    """
    here = Path(__file__).parent
    own = sorted(file for file in here.rglob("*") if file.suffix in (".py", ".html", ".css"))
    borrowed = [
        Path(str(module.__file__))
        for module in (amendment, evaluation, metrics, report, status, text)
    ]
    digest = hashlib.sha256(repr(library_versions).encode())
    for file in [*own, *borrowed]:
        digest.update(file.read_bytes())
    return f"fedgant edition {digest.hexdigest()[:16]}"


def workbook_edition() -> str:
    return edition(xlsxwriter.__version__)
