"""A run on a frozen ResNet-18 at 224 pixels, by `fedgant run`, beside the same run by a release.

It resumes: delete a file of benchmarks/cache/frozen/ to measure that run again.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

from benchmarks.running import CACHE, fedgant_command
from benchmarks.scores.data_sets import ROOT_VARIABLE
from benchmarks.speed import meters

RELEASE = "837e116"
CLASSES = ("airplane", "cat", "frog", "ship", "truck")
SITES, IMAGES_A_SITE, _TEST_IMAGES = ("north", "south", "east"), 52, 200
_AUGMENTATIONS = {"none": "false", "crop-flip": "[crop, flip]"}
_FOLDER = CACHE / "frozen"
_ROOTS = ("proto", "common", "server", "client", "cli")
_PROJECT = Path(__file__).parents[2]
_SETTINGS = {
    "model": "examples.timm_model:build",
    "data.classes": f"[{', '.join(CLASSES)}]",
    "data.shape": "[3, 224, 224]",
    "data.mean": "imagenet",
    "data.std": "imagenet",
    "federation.clients": len(SITES),
    "federation.rounds": 10,
    "training.epochs": 2,
    "training.freeze": "backbone",
    "training.optimizer": "adamw",
    "training.lr": 0.01,
    "audition.epochs": 10,
}
_PHASES = {"start": " joined with ", "training": "Round 10/10", "scoring": "Done after"}
"""Each ends at the first line of output that has these words."""


def _copy_photos(target, split, first, count):
    """CIFAR-10's photos, a class at a time in turn."""
    source = Path(os.getenv(ROOT_VARIABLE, ""), "cifar10-jpeg", split)
    files = {name: sorted((source / name).iterdir()) for name in CLASSES}
    for number in range(first, first + count):
        place, name = number // len(CLASSES), CLASSES[number % len(CLASSES)]
        (target / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(files[name][place], target / name)


def _release_path():
    if not (folder := _FOLDER / RELEASE).exists():
        archive = subprocess.check_output(["git", "archive", RELEASE, *_ROOTS], cwd=_PROJECT)
        folder.mkdir()
        subprocess.run(["tar", "-x", "--exclude=*.md", "-C", folder], input=archive, check=True)
    return os.pathsep.join(str(folder / root) for root in _ROOTS)


def _timed_run(out, settings, environment):
    """The seconds and the CPU seconds of each phase, in all of the command's processes."""
    shutil.rmtree(out, ignore_errors=True)
    sites = [f"--data={_FOLDER / 'sites' / site}" for site in SITES]
    command = fedgant_command("run", out, settings, "--device=cpu", *sites)
    start, before, ends = time.monotonic(), _cpu_of_children(), {}
    with subprocess.Popen(
        command, cwd=_PROJECT, env=environment, stdout=subprocess.PIPE, text=True
    ) as run:
        for line in run.stdout:
            for phase, words in _PHASES.items():
                if words in line and phase not in ends:
                    ends[phase] = time.monotonic() - start, meters.family_cpu_seconds(run.pid)
    assert not run.returncode
    phases, last = {}, (0, 0)
    for phase in _PHASES:
        phases[phase], last = [b - a for a, b in zip(last, ends[phase], strict=True)], ends[phase]
    return phases | {"all": [time.monotonic() - start, _cpu_of_children() - before]}


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _accuracy(out):
    command = [sys.executable, "-m", "fedgant.cli", "predict", out, _FOLDER / "sites" / "test"]
    model = f"--model={_SETTINGS['model']}"
    output = subprocess.check_output([*command, model, "--json"], cwd=_PROJECT)
    answers = json.loads(output)["predictions"]
    return fmean(answer["label"] == Path(answer["image"]).parent.name for answer in answers)


def _measure(augmentation, version):
    out = _FOLDER / f"{augmentation}-{version}"
    if not (file := out.with_suffix(".json")).exists():
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        if version == "release":
            environment["PYTHONPATH"] = _release_path()
        settings = _SETTINGS | {"data.augment": _AUGMENTATIONS[augmentation]}
        file.write_text(json.dumps(_timed_run(out, settings, environment)))
    if "accuracy" not in (figures := json.loads(file.read_text())):
        file.write_text(json.dumps(figures := figures | {"accuracy": _accuracy(out)}))
    clients = json.loads((out / "report.json").read_text())["clients"]
    return figures | {"shares": [client["share"] for client in clients]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("augmentations", nargs="*", default=list(_AUGMENTATIONS))
    arguments = parser.parse_args()
    for number, site in enumerate(SITES):
        _copy_photos(_FOLDER / "sites" / site, "train", number * IMAGES_A_SITE, IMAGES_A_SITE)
    _copy_photos(_FOLDER / "sites" / "test", "test", 0, _TEST_IMAGES)
    for augmentation in arguments.augmentations:
        old, new = (_measure(augmentation, version) for version in ("release", "this"))
        print(f"Augmentation: {augmentation}")
        for phase in (*_PHASES, "all"):
            times = (
                f"{before:6.1f} to {after:5.1f} {unit} ({before / after:4.1f} times)"
                for before, after, unit in zip(old[phase], new[phase], ("s", "CPU s"), strict=True)
            )
            print(f"  {phase:9}", *times, sep="  ")
        for name, figures in {RELEASE: old, "this": new}.items():
            shares = ", ".join(f"{share:.1%}" for share in figures["shares"])
            print(f"  {name:9}  accuracy {figures['accuracy']:.1%}, shares {shares}")


if __name__ == "__main__":
    main()
