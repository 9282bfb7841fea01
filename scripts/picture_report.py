"""Runs the demo, and saves the top of its report as docs/images/report.png. It needs chromium."""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "report.png"
WIDTH = 960


def picture_of(page: Path) -> Image.Image:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page(viewport={"width": WIDTH, "height": 1600}, device_scale_factor=1.5)
        tab.goto(page.as_uri())
        bottom = tab.evaluate("document.querySelector('#certainty').getBoundingClientRect().bottom")
        png = tab.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 32})
    return Image.open(io.BytesIO(png)).convert("RGB")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        demo = ["run", "--out", folder, "--set", "scoring.budget=10000"]
        subprocess.run([sys.executable, "-m", "fedgant.cli", *demo], check=True)
        picture = picture_of(Path(folder, "report.html"))
    PICTURE.parent.mkdir(exist_ok=True)
    picture.quantize(dither=Image.Dither.NONE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
