"""Saves the top of the quick start's report as docs/images/report.png. It needs chromium.

python scripts/picture_report.py handout/report.html
"""

import io
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

PICTURES = Path(__file__).parents[1] / "docs" / "images"
WIDTH = 960


@contextmanager
def browser_tab() -> Iterator[Page]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_page(viewport={"width": WIDTH, "height": 1600}, device_scale_factor=1.5)


def save_picture(tab: Page, down_to: str, name: str) -> None:
    bottom = tab.locator(down_to).evaluate("element => element.getBoundingClientRect().bottom")
    png = tab.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 16})
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    picture.quantize(dither=Image.Dither.NONE).save(PICTURES / name, optimize=True)


def main() -> None:
    with browser_tab() as tab:
        tab.goto(Path(sys.argv[1]).absolute().as_uri())
        save_picture(tab, "#reasons", "report.png")


if __name__ == "__main__":
    main()
