"""A site with more images than memory, through an audition and a round. Linux only.

The client is held to LIMIT by RLIMIT_DATA. That counts all that it allocates, and not the pages
of a mapped file, which the system can take back. The same client without the cache must fail.
"""

import io
import os
import re
import resource
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image
from torch import nn

from benchmarks.running import fedgant_command, scratch_folder

LIMIT = 2_000_000_000
IMAGES, SIDE = 20_000, 224
_COLOURS = {"red": (200, 40, 40), "blue": (40, 40, 200)}
_SETTINGS = {
    "model": "benchmarks.speed.large_data:light",
    "data.shape": f"[3, {SIDE}, {SIDE}]",
    "data.classes": "[red, blue]",
    "federation.clients": 1,
    "federation.rounds": 1,
    "training.epochs": 1,
    "audition.epochs": 1,
    "scoring.gant.steps": 2,
}


def light(num_classes):
    """So small that the time goes to the data."""
    return nn.Sequential(nn.MaxPool2d(1, 28), nn.Flatten(), nn.Linear(3 * 8 * 8, num_classes))


def write_site(folder, images):
    """A hundred JPEGs in each class, over and over."""
    random = np.random.default_rng(images)
    for name, colour in _COLOURS.items():
        (folder / name).mkdir(parents=True)
        contents = []
        for _ in range(100):
            pixels = random.normal(colour, 30, (8, 8, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((SIDE, SIDE)).save(content := io.BytesIO(), "jpeg")
            contents.append(content.getvalue())
        for number in range(images // len(_COLOURS)):
            (folder / name / f"{number}.jpg").write_bytes(contents[number % 100])


def allocated(pid):
    found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) << 10 if found else 0


def join(title, address, folder, cache):
    """Gives the client's exit code."""
    command = [sys.executable, "-m", "fedgant.cli", "join", address, "--share-samples"]
    command += ["--data", folder / "site", "--state", folder / "state", "--device=cpu"]
    start, peak = time.monotonic(), 0
    with subprocess.Popen(
        [*command, "--model", _SETTINGS["model"]],
        env=os.environ | {"XDG_CACHE_HOME": str(cache)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (LIMIT, LIMIT)),
    ) as client:
        while client.poll() is None:
            peak = max(peak, allocated(client.pid))
            time.sleep(0.1)
    print(
        f"{title}: exit code {client.returncode} after {time.monotonic() - start:.0f} s, with at "
        f"most {peak / 1e9:.2f} GB allocated",
        flush=True,
    )
    return client.returncode


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with scratch_folder() as folder:
        write_site(folder / "site", IMAGES)
        print(f"{IMAGES * 3 * SIDE**2 / 1e9:.2f} GB of pixels, and a limit of {LIMIT / 1e9:.2f} GB")
        serve = fedgant_command("serve", folder / "run", _SETTINGS, "--listen", address)
        with subprocess.Popen(serve, stdout=subprocess.DEVNULL) as coordinator:
            try:
                assert join("Without the cache", address, folder, os.devnull)
                assert not join("With the cache", address, folder, folder / "cache")
            finally:
                coordinator.terminate()


if __name__ == "__main__":
    main()
