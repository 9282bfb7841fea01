"""Released run folders, and where the report is looked for."""

import contextlib
import shutil
from pathlib import Path

import pytest

from fedgant.cli.dashboard.report import ReportFinder
from fedgant.cli.dashboard.watcher import Watcher
from fedgant.cli.following import open_source
from fedgant.client.state_folder import default_state_path
from fedgant.common.documents.report import encode_report, read_report
from support.dashboards import dashboard, fetch, training, unpack_released


@contextlib.contextmanager
def showing(folder):
    with contextlib.closing(Watcher(open_source(folder))) as watcher, dashboard(watcher) as server:
        next(now for now in watcher.snapshots() if now.status or now.error)
        yield server.address


@pytest.mark.parametrize("number", [1, 5])
def test_a_released_folder_shows_its_losses_shares_and_report(number):
    unpack_released(number)
    with showing("finished") as address:
        page, report = fetch(address).text, read_report("finished")
        assert [c for c in report.clients if f"{c.share:.1%}" not in page] == []
        assert ("has no ranges" in page) == (number == 1)
        assert "Training loss at each client" in page
        assert report.model_sha256 in fetch(address, "/report.html").text
    with showing("unfinished") as address:
        assert "No coordinator is running" in fetch(address).text
        assert fetch(address, "/report.html").status == 404


def test_a_member_gets_its_own_copy_once_it_has_one_and_never_another_runs(script):
    unpack_released(5)
    done = training({"north": 1.0}, phase="done", run_id=read_report("finished").run_id)
    member, watcher = ReportFinder(script, None, "north"), ReportFinder(script, None, None)
    assert member.find(done) is None
    (state := default_state_path(done.run_id, "north")).mkdir(parents=True)
    shutil.copy("finished/report.json", state)
    assert (member.find(done).folder.path, watcher.find(done)) == (state, None)
    given = ReportFinder(script, Path("finished"), None)
    assert given.find(done.model_copy(update={"run_id": "other"})) is None
    assert given.find(done)


def test_a_report_that_cannot_be_drawn_is_explained_and_the_page_stays():
    unpack_released(5)
    report = read_report("finished")
    clients = tuple(c.model_copy(update={"payout": "a lot"}) for c in report.clients)
    odd = report.model_copy(update={"clients": clients})
    Path("finished/report.json").write_bytes(encode_report(odd))
    with showing("finished") as address:
        assert "The run is done" in fetch(address).text
        assert "Cannot draw the result in finished" in fetch(address, "/report.html").text
