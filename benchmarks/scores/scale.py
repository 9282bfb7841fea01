"""The time and memory of `fedgant score` with the default model."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.nn import functional

from benchmarks.scores.data_sets import open_data_set
from benchmarks.scores.members import Member
from benchmarks.scores.simulation import Run
from benchmarks.scores.tables import print_table
from fedgant.common.data.images import Images
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier

_IMAGES = 400


def cases(_):
    return [(10, 10), (10, 100), (100, 10), (100, 100)]


def prepare(case):
    """Short auditions and two rounds, since the cost of scoring depends on neither."""
    clients, classes = case
    torch.set_num_threads(1)
    data_set = open_data_set("mnist")
    spec = data_set.spec.model_copy(update={"classes": tuple(map(str, range(classes)))})
    data = data_set.train.load()
    if classes == 100:
        data = _two_digit_numbers(data)
    parts = torch.arange(clients * _IMAGES).chunk(clients)
    members = [Member(index, data.select(part)) for index, part in enumerate(parts)]
    classifier = Classifier(build_model("cnn", spec, 0), spec, torch.device("cpu"))
    settings = {"audition": {"epochs": 6}, "training": {"lr": 0.06}, "federation": {"rounds": 2}}
    return Run(f"scale/{clients}-{classes}", classifier, members, 0, **settings).folder.path


def _two_digit_numbers(digits):
    side_by_side = torch.cat([digits.x, digits.x.roll(1, 0)], dim=3)
    squeezed = functional.avg_pool2d(side_by_side.float(), (1, 2)).round().to(torch.uint8)
    return Images(squeezed, 10 * digits.y + digits.y.roll(1))


def measure(case):
    # A child's peak memory starts from its parent's, so this process must stay small.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere:
        folder = elsewhere.submit(prepare, case).result()
    start = time.monotonic()
    command = [sys.executable, "-m", "fedgant.cli", "score", str(folder), "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - start
    assert status == 0
    report = json.loads((folder / "report.json").read_text())
    return {"seconds": seconds, "kilobytes": usage.ru_maxrss, "notes": report["notes"]}


def show(results):
    rows = [
        [*case, f"{result['seconds']:.0f}", f"{result['kilobytes'] / 1e6:.2f}"]
        for case, result in results.items()
    ]
    print_table(["Clients", "Classes", "Seconds", "Peak memory, GB"], rows)
