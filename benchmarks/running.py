"""What the benchmarks share: running the real command, in folders that let them resume."""

import json
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).with_name("cache")


def run_fedgant(out, settings, config=None):
    """Gives the report. A finished run is reused, and an unfinished one is resumed."""
    report = out / "report.json"
    if not report.exists():
        command = [sys.executable, "-m", "fedgant.cli", "run", "--out", str(out)]
        command += [str(config)] if config else []
        command += [f"--set={key}={value}" for key, value in settings.items()]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads(report.read_text())
