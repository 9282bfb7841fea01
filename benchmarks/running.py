"""What the benchmarks share: running the real command, in folders that let them resume."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(__file__).with_name("cache")


@contextmanager
def scratch_folder():
    """On the project's disk, since the system's temporary folder may be in memory."""
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        yield Path(folder)


def fedgant_command(verb, out, settings, *more):
    assignments = [f"--set={key}={value}" for key, value in settings.items()]
    return [sys.executable, "-m", "fedgant.cli", verb, "--out", str(out), *more, *assignments]


def run_fedgant(out, settings, config=None):
    """Gives the report. A finished run is reused, and an unfinished one is resumed."""
    report = out / "report.json"
    if not report.exists():
        command = fedgant_command("run", out, settings, *([str(config)] if config else []))
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads(report.read_text())
