"""The smallest model of each torchvision family, through `check`, a scored round and `verify`."""

import argparse
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from running import CACHE

from fedgant.common.data.builtin import open_builtin

# The side of the images: the default of 32, unless the family needs more.
FAMILIES = {
    "alexnet": 64,
    "convnext_tiny": 32,
    "densenet121": 32,
    "efficientnet_b0": 32,
    "efficientnet_v2_s": 32,
    "googlenet": 32,
    "inception_v3": 96,
    "maxvit_t": 224,
    "mnasnet0_5": 32,
    "mobilenet_v2": 32,
    "mobilenet_v3_small": 32,
    "regnet_x_400mf": 32,
    "regnet_y_400mf": 32,
    "resnet18": 32,
    "resnext50_32x4d": 32,
    "shufflenet_v2_x0_5": 32,
    "squeezenet1_1": 32,
    "swin_t": 32,
    "swin_v2_t": 32,
    "vgg11": 32,
    "vgg11_bn": 32,
    "vit_b_16": 32,
    "wide_resnet50_2": 32,
}
SETTINGS = {
    "federation.clients": 2,
    "federation.rounds": 1,
    "training.batch_size": 16,
    "training.lr": 0.003,
    "audition.epochs": 2,
    "scoring.gant.steps": 5,
}
# Untrained, it has enormous gradients wherever its input is exactly 0, as on a black background.
OWN_SETTINGS = {"convnext_tiny": {"data.mean": 0.5}}
IMAGES = 64


def write_data(folder):
    """Writes two sites and a test set, and gives the arguments that name them."""
    demo = open_builtin("demo", "train", None)[0].load()
    files = [folder / f"{name}.npz" for name in ("north", "south", "test")]
    for file, x, y in zip(files, demo.x.split(IMAGES), demo.y.split(IMAGES), strict=False):
        np.savez(file, x=x[:, 0].numpy(), y=y.numpy())
    north, south, test = files
    return [f"--data={north}", f"--data={south}", f"--set=data.test={test}"]


def try_family(model, folder, data, device):
    """Gives the model's row of the table. A model that has passed is not tried again."""
    passed, log, out = folder / f"{model}.passed", folder / f"{model}.log", folder / model
    if passed.exists():
        return passed.read_text()
    side = FAMILIES[model]
    settings = SETTINGS | {"model": model, "data.classes": 10, "data.shape": [3, side, side]}
    settings |= OWN_SETTINGS.get(model, {})
    flags = [*data, f"--device={device}", *(f"--set={k}={v}" for k, v in settings.items())]
    commands = [["check", *flags], ["run", *flags, "--workers=1", f"--out={out}"], ["verify", out]]
    row, start = f"| `{model}` | {side} |", time.monotonic()
    shutil.rmtree(out, ignore_errors=True)
    with log.open("w") as output:
        for command in commands:
            line = [sys.executable, "-m", "fedgant.cli", *command]
            if subprocess.run(line, stdout=output, stderr=output).returncode:
                lines = log.read_text().splitlines() or [""]
                last = next((text for text in lines if text.startswith("Error:")), lines[-1])
                return f"{row} FAIL in `{command[0]}`: {last} (see {log}) | |"
    shutil.rmtree(out)
    passed.write_text(f"{row} pass | {time.monotonic() - start:.0f} |")
    return passed.read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=FAMILIES, default=FAMILIES, metavar="MODEL")
    parser.add_argument("--jobs", type=int, default=1, help="models to try at once")
    options = parser.parse_args()
    folder = CACHE / "families" / options.device.replace(":", "-")
    folder.mkdir(parents=True, exist_ok=True)
    data, failures = write_data(folder), 0
    print("| Model | Side | Result | Seconds |\n|---|---|---|---|", flush=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        for row in pool.map(lambda m: try_family(m, folder, data, options.device), options.only):
            print(row, flush=True)
            failures += "FAIL" in row
    sys.exit(f"{failures} failed." if failures else 0)


if __name__ == "__main__":
    main()
