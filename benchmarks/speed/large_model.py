"""One real round of a model above 2 GiB, by `fedgant run`."""

import json
import subprocess
import time

from torch import nn

from benchmarks.running import fedgant_command, scratch_folder
from benchmarks.speed import meters

_SETTINGS = {
    "model": "benchmarks.speed.large_model:wide",
    "data.limit": 128,
    "federation.clients": 2,
    "federation.rounds": 1,
    "training.epochs": 1,
    "training.lr": 0.001,
    "scoring.evidence": "none",
}


def wide(num_classes):
    """Its first tensor alone is above 2 GiB."""
    layers = [nn.Flatten(), nn.AdaptiveAvgPool1d(24_000), nn.Linear(24_000, 24_000), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(24_000, num_classes))


def main():
    with scratch_folder() as folder:
        start = time.monotonic()
        command = fedgant_command("run", folder, _SETTINGS, "--workers=1")
        with subprocess.Popen(command) as run:
            peak = meters.peak_of_family(run)
        assert not run.returncode
        (row,) = json.loads((folder / "report.json").read_text())["rounds"]
        print(
            f"{(folder / 'model.safetensors').stat().st_size / 1e9:.2f} GB: the round took "
            f"{row['duration']:.0f} s for {len(row['reported'])} diffs, and the run "
            f"{time.monotonic() - start:.0f} s and {peak / 1e9:.1f} GB of memory"
        )


if __name__ == "__main__":
    main()
