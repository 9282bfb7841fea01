"""What the dashboard serves: the page, its style and script, and the report."""

import functools
import math
import threading
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path

from fedgant.cli.dashboard import overview
from fedgant.cli.dashboard.clients import ClientTable, state_of
from fedgant.cli.dashboard.curves import Charts, format_loss
from fedgant.cli.dashboard.report import ReportFinder
from fedgant.cli.dashboard.rounds import RoundTable
from fedgant.cli.dashboard.shares import Shares
from fedgant.cli.dashboard.view import View
from fedgant.cli.dashboard.watcher import Snapshot, Watcher
from fedgant.cli.dashboard.web import Response
from fedgant.cli.output.views import ignored_lines
from fedgant.common.documents.status import RunStatus
from fedgant.common.errors import FedgantError
from fedgant.common.text import money
from fedgant.server.presentation.labels import Labels
from fedgant.server.presentation.page.charts import MARKS
from fedgant.server.presentation.page.templating import templates

_PAUSE_SECONDS = 1.0
"""The least time between two updates of a page."""
_HOLD_SECONDS = 4.0
"""After this much more, a page is sent even without a change, since its times have moved on."""

_IS_OPEN_SECONDS = 10.0
"""A page that has asked this recently is taken to be open."""
_FAREWELL_SECONDS = 20.0
"""The longest wait for an open page to fetch the last status and the report."""

_SHEETS = ("style.css", "quality.css", "members.css", "dashboard.css")
_REPORT_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; frame-ancestors 'none'"
)
"""The report's own policy narrows this to the hash of its style."""


class Site:
    def __init__(self, watcher: Watcher, reports: ReportFinder, ends_with_run: bool) -> None:
        self.watcher = watcher
        self._reports = reports
        self._ends_with_run = ends_with_run
        self._templates = templates("fedgant.cli.dashboard")
        self._visited_at = -math.inf
        self._has_been_told = threading.Event()

    def let_pages_finish(self) -> None:
        """Waits until a page has all of the run's end, and a little longer for any others."""
        if time.monotonic() - self._visited_at < _IS_OPEN_SECONDS:
            self._has_been_told.wait(_FAREWELL_SECONDS)
            time.sleep(2 * _PAUSE_SECONDS)

    def __call__(self, path: str, query: Mapping[str, str]) -> Response:
        if path == "/":
            self._visited_at = time.monotonic()
            if since := query.get("since"):
                self._await_change(since)
            return Response(self._page(self.watcher.snapshot, View.of(query)), "text/html")
        if path == "/style.css":
            sheets = (self._templates.get_template(sheet) for sheet in _SHEETS)
            return Response("\n".join(s.render(report_sha256="") for s in sheets), "text/css")
        if path == "/dashboard.js":
            return Response(Path(__file__).with_name("dashboard.js").read_text(), "text/javascript")
        if path == "/report.html" and (found := self._reports.find(self.watcher.snapshot.status)):
            try:
                policy = {"Content-Security-Policy": _REPORT_POLICY}
                return Response(found.page(), "text/html", headers=policy)
            except FedgantError as error:
                return Response(f"{error}\n", code=HTTPStatus.INTERNAL_SERVER_ERROR)
        return Response("There is no such page.\n", code=HTTPStatus.NOT_FOUND)

    def _await_change(self, since: str) -> None:
        # The script asks again only when it has shown that version, and kept any report.
        now = self.watcher.snapshot
        if now.version == since and (now.error or (now.status and now.status.is_over)):
            self._has_been_told.set()
        time.sleep(_PAUSE_SECONDS)
        self.watcher.after(since, _HOLD_SECONDS)

    def _page(self, snapshot: Snapshot, view: View) -> str:
        status = snapshot.status
        parts = self._parts(snapshot, status, view) if status else {"labels": Labels(())}
        return self._templates.get_template("dashboard.html").render(
            snapshot=snapshot,
            status=status,
            view=view,
            now=datetime.now(UTC),
            heard_at=datetime.fromtimestamp(snapshot.heard_at, UTC),
            ends_with_run=self._ends_with_run,
            overview=overview,
            **parts,
        )

    def _parts(self, snapshot: Snapshot, status: RunStatus, view: View) -> dict[str, object]:
        names = tuple(client.name for client in status.clients)
        chosen = view.client if view.client in names else status.viewer
        is_abridged = chosen != status.viewer and not all(r.picked for r in status.rounds)
        found = self._reports.find(status)
        report = found.report if found else None
        return {
            "labels": _labels(names),
            "chosen": chosen,
            "charts": Charts.of(
                status, chosen, self.watcher.with_site(snapshot, chosen) if is_abridged else None
            ),
            "clients": ClientTable.of(status, view),
            "rounds": RoundTable.of(status, view),
            "opened": self.watcher.with_round(snapshot, view.round),
            "shares": Shares.of(status, report, view) if snapshot.is_done else None,
            "found": found,
            "is_folder": snapshot.is_done and self.watcher.source.folder,
            "amendments": [amendment.describe() for amendment in status.amendments[::-1]],
            "ignored": ignored_lines(status)[::-1],
            "marks": MARKS,
            "state_of": state_of,
            "format_loss": format_loss,
            "money": money,
        }


_labels = functools.lru_cache(1)(Labels)
