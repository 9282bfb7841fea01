"""Reading a page in a browser's tab."""

import contextlib
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from fedgant.server.presentation.files import write_page_or_warn
from support.reports import folder_with

STICKING_OUT = """() => [...document.querySelectorAll("body *")]
    .filter(e => e.getBoundingClientRect().right > innerWidth && !e.closest(".wide"))
    .map(e => e.outerHTML.slice(0, 80))"""


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH, which .ci/run installs")
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=program)) as browser,
    ):
        yield browser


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
