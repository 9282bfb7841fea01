import pytest

from support.browser import chromium


@pytest.fixture(scope="module")
def tab():
    with chromium() as browser:
        yield browser.new_page(viewport={"width": 375, "height": 700})
