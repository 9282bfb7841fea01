"""Saves the dashboard of a demo run in mid-training as docs/images/dashboard.png.

It needs chromium, and takes a few minutes: python scripts/picture_dashboard.py
"""

import re
import subprocess
import sys
import tempfile

from picture_report import browser_tab, save_picture

SETTINGS = {"federation.rounds": 20, "training.epochs": 3, "audition.epochs": 1}
# Progress comes with the heartbeats, and a quick machine ends its training between two.
MID_ROUND = ("#round-9", "td progress, #round-13")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, browser_tab() as tab:
        command = [sys.executable, "-m", "fedgant.cli", "run", "--out", f"{folder}/run"]
        command += [
            "--dashboard-listen=127.0.0.1:0",
            *(f"--set={k}={v}" for k, v in SETTINGS.items()),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
            try:
                tab.goto(
                    next(url[0] for line in run.stdout if (url := re.search(r"http\S+", line)))
                )
                while not all(tab.locator(part).count() for part in MID_ROUND):
                    assert tab.locator(".live").count(), "the run has ended"
                    tab.wait_for_timeout(500)
                save_picture(tab, "#clients", "dashboard.png")
            finally:
                run.terminate()


if __name__ == "__main__":
    main()
