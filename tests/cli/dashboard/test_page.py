"""The page in a browser, on statuses that no small run would reach."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
from playwright.sync_api import expect

from fedgant.common.documents.report import read_report
from fedgant.common.documents.status import (
    RETRAINED,
    Alert,
    ClientStatus,
    Contribution,
    IgnoredPush,
    Progress,
)
from fedgant.server.storage.folders import RunFolder
from support.browser import STICKING_OUT, texts
from support.dashboards import HOSTILE, dashboard, fetch, training, unpack_released

CROWD = {f"site-{number}": number / 100 for number in range(1, 1001)}
TWO = {"north": 1.7, "south": 0.00004}


@pytest.fixture
def shown(script, tab):
    """Opens the page with a status, and keeps its server."""
    with dashboard(script.watcher) as server:

        def show(status, query=""):
            script.tell(status)
            tab.goto(server.url + query)
            return server

        yield show


def update(script, tab, status, lost=""):
    script.tell(status, lost)
    expect(tab.locator("#page")).to_have_attribute("data-version", script.watcher.snapshot.version)


def alerts(count):
    return [Alert(kind="test", text=f"This is warning number {n}.") for n in range(count)]


def test_each_phase_opens_with_what_the_run_is_doing(script, tab, shown):
    before = {"rounds": 0, "phase": "joining"}
    auditioned = [ClientStatus(name=name, samples=8, audition="done") for name in TWO]
    shown(None)
    assert texts(tab, "h1") == ["Looking for the run"]
    for changes, headline in [
        (before | {"clients": []}, "Clients are joining"),
        (before, "Preparing for round 1"),
        ({}, "Training, round 3 of 2,000"),
        ({"unattended": True}, "Interrupted in round 3 of 2,000"),
        ({"phase": "scoring", "clients": auditioned}, "Scoring the clients"),
        ({"phase": "scoring", "progress": Progress(label=RETRAINED)}, "Retraining, to measure"),
        ({"phase": "failed", "error": "Too few reported."}, "The run has failed"),
        ({"phase": "done"}, "The run is done"),
    ]:
        update(script, tab, training(TWO, **changes))
        assert tab.inner_text("h1").startswith(headline)
        assert tab.title().startswith(headline)
        assert tab.evaluate(STICKING_OUT) == []
    assert texts(tab, ".state, #loss-by-site .aside") == ["The scale is logarithmic."]
    update(script, tab, training({"north": -1, "south": 1}, phase="done"))
    assert texts(tab, "#loss-by-site .aside") == [""]
    assert texts(tab, "#warnings") == ["This run has no shares to pay by."]


def test_an_update_keeps_the_readers_place(script, tab, shown):
    shown(training(CROWD, alerts=alerts(4)))
    assert tab.evaluate("document.querySelectorAll('*').length") < 1000
    tab.click("#alerts summary")
    tab.focus("#find")
    tab.keyboard.type("site-1")
    expect(tab.locator("#page-pager span")).to_have_text("1 to 25 of 112 clients")
    tab.press("#sort-loss", "Enter")
    expect(tab.locator(".clients tbody th").first).to_have_text("site-1000")
    tab.press("#page-next", "Enter")
    expect(tab.locator(".clients tbody th").first).to_have_text("site-175")
    tab.evaluate("getSelection().selectAllChildren(document.getElementById('choose:site-170'))")
    tab.focus("#page-next")
    place = """() => [
        document.querySelector('#page-next').getBoundingClientRect().top,
        document.activeElement.id, String(getSelection()), document.querySelector('#find').value,
        document.querySelector('#alerts details').open, location.search,
    ]"""
    before, scrolled = tab.evaluate(place), tab.evaluate("scrollY")
    assert before[1:] == ["page-next", "site-170", "site-1", True, "?find=site-1&sort=-loss&page=1"]
    update(script, tab, training(CROWD, rounds=30, alerts=alerts(9)))
    assert tab.evaluate(place) == [pytest.approx(before[0], abs=1), *before[1:]]
    assert tab.evaluate("scrollY") > scrolled
    assert tab.inner_text("h1") == "Training, round 30 of 2,000"


def test_rows_that_change_places_keep_the_focus_and_equal_a_fresh_page(script, tab, shown):
    shown(training({"a": 1, "b": 2, "c": 3}), "?sort=loss&round=2")
    tab.focus("[id='choose:c']")
    update(script, tab, training({"a": 3, "c": 1, "d": 2}, rounds=40, alerts=alerts(1)))
    assert texts(tab, ".clients tbody th") == ["c", "d", "a"]
    assert tab.evaluate("document.activeElement.id") == "choose:c"
    assert texts(tab, "#round-2 .because") == ["Reported: a, c, d"]
    tab.evaluate("window.patched = document.querySelector('#page').cloneNode(true)")
    assert tab.evaluate("""async () => patched.isEqualNode(new DOMParser()
        .parseFromString(await (await fetch(location)).text(), 'text/html').querySelector('#page'))
    """)


def test_users_text_stays_text(script, tab, shown):
    first, second = HOSTILE[:2]
    hostile = {
        "run_id": first,
        "waiting_for": second,
        "deadline": second,
        "metric": first,
        "currency": first,
        "alerts": [Alert(kind=first, text=second)],
        "ignored": [IgnoredPush(name=first, reason=second)],
        "progress": Progress(label=second, total=1),
        "clients": [
            ClientStatus(name=name, samples=1, state=name, device=name, last_contact=name)
            for name in HOSTILE
        ],
    }
    status = training(dict.fromkeys(HOSTILE, 1.0), **hostile)
    shown(status, f"?round=1&find={HOSTILE[0][0]}&state={second}")
    tab.click("#only-")
    tab.fill("#find", "")
    tab.get_by_role("link", name=HOSTILE[2]).click()
    expect(tab.locator("#chosen-client b")).to_have_text(HOSTILE[2])
    assert tab.evaluate(STICKING_OUT) == []
    shares = [
        Contribution(
            name=name, share=0.2, payout=name, flags=[name], reason=name, owner=name,
            share_interval=[0.1], payout_interval=[name, name],
        )
        for name in HOSTILE
    ]  # fmt: skip
    result = {"phase": "done", "contributions": shares, "notes": HOSTILE, "warnings": HOSTILE}
    update(script, tab, status.model_copy(update=result))
    assert texts(tab, ".flag") == list(HOSTILE)
    assert tab.locator("body img, body script").count() == 0
    assert tab.evaluate(STICKING_OUT) == []


def test_a_share_comes_with_its_range_its_flag_and_the_notes(tab, shown):
    shares = [
        Contribution(name="south", flags=["It sent no audition."]),
        Contribution(
            name="north",
            share=1,
            share_interval=(0.6, 1),
            payout="1000.00",
            payout_interval=("600.00", "1000.00"),
        ),
    ]
    shown(training(TWO, phase="done", contributions=shares, notes=["Rough."], currency="EUR"))
    assert texts(tab, "#shares tbody") == [
        "north 600.00 to 1,000.00 EUR 1,000.00 EUR 100.0% 60.0% to 100.0%",
        "south flagged Not scored 0.00 EUR \N{EN DASH} It sent no audition.",
    ]
    assert texts(tab, "#warnings li")[0] == "Rough."
    assert "--state" in tab.inner_text("#report")


def test_a_lost_coordinator_and_a_lost_dashboard_are_told_apart(script, tab):
    status = training(TWO, seconds_left=600)
    with dashboard(script.watcher) as server:
        script.tell(status)
        tab.goto(server.url)
        assert texts(tab, "#time-left dd, .live") == ["Live", "About 10m"]
        released = training(TWO, view="", progress=Progress(label="Rounds", seconds_left=300))
        update(script, tab, released)
        assert texts(tab, "#time-left dd") == ["About 5m of this phase"]
        update(script, tab, status, lost="Lost the coordinator.")
        assert texts(tab, "#time-left dd, .live") == ["Not known"]
        assert tab.inner_text("#lost").startswith("Lost the coordinator. All below is as it was at")
        assert tab.locator(".stale").count() == 1
    script.tell(status)
    expect(tab.locator("#offline")).to_contain_text("Lost the dashboard")
    assert not tab.is_visible(".live")
    with dashboard(script.watcher, server.address.port):
        expect(tab.locator(".live")).to_be_visible()
        assert texts(tab, ".banner, .stale") == ["", ""]


def test_a_page_keeps_the_report_when_the_dashboard_ends_with_the_run(script, tab):
    unpack_released(5)
    script.folder, report = RunFolder(Path("finished")), read_report("finished")
    with dashboard(script.watcher, ends_with_run=True) as server:
        script.tell(training(TWO))
        tab.goto(server.url)
        script.tell(training(TWO, phase="done", run_id=report.run_id))
        server.site.let_pages_finish()
    script.tell(script.watcher.snapshot.status)
    expect(tab.locator("#offline")).to_contain_text("this page keeps the run's result")
    with tab.expect_download() as saved:
        tab.click("#save-report")
    assert report.model_sha256 in saved.value.path().read_text()


def test_a_status_that_is_slow_to_come_makes_no_client_look_silent(script):
    clients = [
        ClientStatus(name=state, samples=1, state=state, last_contact="2020-01-01T00:00:00Z")
        for state in ("training", "away")
    ]
    script.tell(training(TWO, clients=clients))
    heard_at = datetime(2020, 1, 1, 0, 0, 3, tzinfo=UTC).timestamp()
    script.watcher.snapshot = replace(script.watcher.snapshot, heard_at=heard_at)
    with dashboard(script.watcher) as server:
        present, away = re.findall(r">([^<]*) ago<", fetch(server.address).text)
    assert (present, "h" in away) == ("3s", True)
