import contextlib

import pytest
from playwright.sync_api import expect

from fedgant.cli.dashboard import site
from support.browser import chromium
from support.dashboards import Script

expect.set_options(timeout=60_000)


@pytest.fixture(autouse=True)
def _without_pauses(monkeypatch):
    monkeypatch.setattr(site, "_PAUSE_SECONDS", 0.01)


@pytest.fixture
def script():
    with contextlib.closing(Script()) as source:
        yield source


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def tab(browser):
    """A phone's. No page may break its policy, raise an error or ask another host for anything."""
    faults = []

    def check_message(message):
        # The browser itself reports each request that finds no server.
        if "net::ERR_" not in message.text:
            faults.append(message.text)

    def check_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:", "blob:")):
            faults.append(request.url)

    with contextlib.closing(browser.new_page(viewport={"width": 360, "height": 700})) as page:
        page.on("console", check_message)
        page.on("request", check_request)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        yield page
    assert faults == []
