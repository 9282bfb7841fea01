"""The report of a finished run, if this machine has it. No call gives it to a mere watcher."""

from dataclasses import dataclass
from pathlib import Path

from fedgant.cli.following import Source
from fedgant.cli.output.outcome import report_if_readable
from fedgant.client.state_folder import default_state_path
from fedgant.common.documents.report import Report
from fedgant.common.documents.status import RunStatus
from fedgant.common.files import file_sha256
from fedgant.server.storage.folders import ResultsFolder


@dataclass(frozen=True)
class FoundReport:
    folder: ResultsFolder
    report: Report
    sha256: str

    def page(self) -> str:
        """It is drawn again, since a run folder's own may show confidential images."""
        # That loads the image and spreadsheet libraries.
        from fedgant.server.presentation.files import members_page

        return members_page(self.folder, self.report, self.sha256)


class ReportFinder:
    def __init__(self, source: Source, state: Path | None, member: str | None) -> None:
        """Without a `state` folder, it looks where `join` keeps that of `member` by default."""
        self._source = source
        self._state = state
        self._member = member
        self._found: FoundReport | None = None

    def find(self, status: RunStatus | None) -> FoundReport | None:
        """It looks until it succeeds, since a client gets its copy after the run is done."""
        if status and status.phase == "done" and not self._found:
            own = self._state or (self._member and default_state_path(status.run_id, self._member))
            folder = self._source.folder or (ResultsFolder(own) if own else None)
            report = report_if_readable(folder.report) if folder else None
            if folder and report and report.run_id == status.run_id:
                self._found = FoundReport(folder, report, file_sha256(folder.report))
        return self._found
