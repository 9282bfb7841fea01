"""report.html, in a real browser."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from fedgant.server.presentation.files import gallery_of, present_again, write_page_or_warn
from fedgant.server.storage.folders import RunFolder
from support.reports import AWKWARD_NAMES, folder_with, made_up_report, released

CROWD = [f"hospital-{number}" for number in range(100)]
STICKING_OUT = """() => [...document.querySelectorAll("body *")]
    .filter(e => e.getBoundingClientRect().right > innerWidth && !e.closest(".wide"))
    .map(e => e.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH, which .ci/run installs")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        with contextlib.closing(browser):
            yield browser.new_page(viewport={"width": 375, "height": 700})


def visit(tab, file):
    """Every page must fit a phone, ask for nothing, and break no rule of its own policy."""
    requests, messages = [], []
    listeners = {
        "request": lambda r: requests.append(r.url),
        "console": lambda m: messages.append(m),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(address := file.absolute().as_uri())
    assert tab.evaluate("document.documentElement.scrollWidth") == 375
    assert tab.evaluate(STICKING_OUT) == []
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [url for url in requests if not url.startswith("data:")] == [address]
    assert messages == []


def show(tab, report):
    visit(tab, write_page_or_warn(folder_with(report, Path("result"))))


def texts(tab, selector):
    return [" ".join(text.split()) for text in tab.locator(selector).all_inner_texts()]


def test_it_opens_with_who_gets_what(tab):
    report = made_up_report()
    report["clients"].reverse()
    show(tab, report)
    assert texts(tab, "h2")[:3] == ["Who gets what", "How sure the shares are", "Why"]
    assert texts(tab, "#shares tbody tr") == [
        "a 50.0% 45.0% to 55.0% 30,000.00",
        "b 33.3% 30.0% to 36.7% 20,000.00",
        "c 16.7% 15.0% to 18.3% 10,000.00",
    ]
    widths = [bar.bounding_box()["width"] for bar in tab.locator("#shares rect").all()]
    assert [width / widths[2] for width in widths] == pytest.approx([3, 2, 1], abs=0.01)
    (certainty,) = texts(tab, "#certainty")
    assert "5.0 percentage points, 19 times out of 20. That would not change the" in certainty
    assert texts(tab, ".notice") == []
    assert texts(tab, "#rounds tbody td:last-child") == ["3 of 3", "3 of 3", "2 of 3"]


def test_names_stay_text(tab):
    report = made_up_report(AWKWARD_NAMES, AWKWARD_NAMES)
    report["run_id"] = report["settings"]["model"] = script = AWKWARD_NAMES[0]
    report["notes"] = report["clients"][1]["flags"] = [script]
    report["rounds"][2]["rejected"] = [{"name": AWKWARD_NAMES[-1], "reason": script}]
    show(tab, report)
    assert tuple(texts(tab, "#shares bdi")) == AWKWARD_NAMES
    assert tab.locator("script, img").count() == 0
    assert tab.title() == f"Contribution report, run {script}"
    assert tab.locator("#rounds tbody tr:last-child .rejected").count() == 1


def test_warnings_come_before_any_share(tab):
    report = made_up_report() | {"official": False, "notes": ["The joint model is too weak."]}
    report["clients"][1] |= {"flags": ["It sent noise."], "share_interval": [0.3, 0.46]}
    report["clients"][2] = {"name": "c", "samples": 9, "rounds_picked": 1}
    show(tab, report)
    assert texts(tab, "main > :first-child") == [
        "Unofficial result. Do not pay by it. The joint model is too weak. 1 client is flagged. "
        "Flags, below, says why."
    ]
    assert texts(tab, ".flags div") == ["b It sent noise."]
    assert "The order of a and b is too close to call." in texts(tab, "#certainty")[0]
    assert "Not scored" in texts(tab, "#shares tbody tr")[2]


def test_one_round_with_no_scores_and_no_test_set(tab):
    report = made_up_report(rounds=1) | {"test_set_sizes": None}
    report["settings"]["scoring"]["evidence"] = "none"
    report["clients"] = [{"name": name, "samples": 9, "rounds_picked": 1} for name in "abc"]
    report["rounds"][0] |= {"accuracy": None, "loss": None}
    show(tab, report)
    assert texts(tab, "#warnings")[0].startswith("This run has no shares to pay by. Scoring was")
    assert tab.locator("#shares, #reasons, #images").count() == 0
    assert "no real test images" in texts(tab, "#curves")[0]
    assert tab.locator("#curves circle").count() == 2


def test_a_hundred_clients_are_all_listed_and_print_compactly(tab):
    show(tab, made_up_report(CROWD, [f"class {n}" for n in range(10)], rounds=40))
    assert texts(tab, "#shares bdi") == CROWD
    assert texts(tab, "h2")[:2] == ["How sure the shares are", "Who gets what"]
    assert tab.locator("#classes tbody td").count() == 1000
    assert 5 < len(re.findall(rb"/Type /Page\b", tab.pdf(prefer_css_page_size=True))) <= 15


@pytest.mark.parametrize("version", [1, 4])
def test_a_released_run_gets_a_page_with_its_images(tab, version):
    run = RunFolder(released(version, Path()) / "finished")
    present_again(run, gallery_of(run))
    visit(tab, run.page)
    assert tab.evaluate("[...document.images].map(image => image.naturalHeight)") == [32, 32]
    assert "fedgant export" in texts(tab, "#confidential")[0]
    assert ("cannot be verified" in texts(tab, "#verifying")[0]) == (version == 1)


def test_the_page_stays_small_however_large_the_run():
    names = [f"c{number}" for number in range(1100)]
    report = made_up_report(names[:3], [f"k{n}" for n in range(120)], rounds=1000)
    report["clients"] = [report["clients"][0] | {"name": name} for name in names]
    page = write_page_or_warn(folder_with(report, Path("result"))).read_text()
    assert len(page) < 1_200_000
    for text in ("first 1,000 of 1,100 clients", "first 20 of 120 classes", "for 10 rounds"):
        assert text in page


def test_it_says_which_free_rider_checks_were_left_out_and_for_whom(tab):
    skipped = [{"reason": "adamw", "diffs": 3, "clients": [AWKWARD_NAMES[0]]}]
    checks = [
        {"check": "zero", "checked": 8, "skipped": []},
        {"check": "noise", "checked": 5, "skipped": skipped},
    ]
    folder = folder_with(made_up_report() | {"free_rider_checks": checks}, Path("result"))
    visit(tab, write_page_or_warn(folder))
    assert tab.locator("#checks li").all_inner_texts() == [
        "Sending no change. Checked in 8 of 8 diffs.",
        f"Sending random noise. Checked in 5 of 8 diffs. Left out or relaxed in 3 from "
        f"{AWKWARD_NAMES[0]}, because the AdamW optimizer can make honest work look like noise.",
    ]
