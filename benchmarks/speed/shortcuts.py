"""What each shortcut gains on its own: with it and without, in turns."""

import argparse
import time
from functools import partial
from statistics import median
from unittest import mock

import torch

from benchmarks.running import fedgant_command
from benchmarks.scores.tables import print_table
from benchmarks.speed import contenders, rounds
from fedgant.client import state_folder, transfers
from fedgant.client.training import loop
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.process import keep_freed_memory

_IMAGES = 640
_SERVE = """
from fedgant.cli.main import main
from fedgant.common.wire import chunks
from fedgant.server.aggregation.running_sum import RunningSum
from fedgant.server.storage import blobs

{}
main()
"""
_NEW_FILES = """
prune = blobs.Blobs.prune
blobs.Blobs.prune = lambda self, needed, reusable=(): prune(self, needed)
"""


def train_resnet(with_shortcut):
    """The seconds that ResNet-18 takes for an epoch of 32x32 images."""
    keep_freed_memory()
    torch.set_num_threads(1)
    spec = ImageSpec(classes=tuple("0123456789"), shape=(3, 32, 32), augment=True)
    x = torch.randint(256, (_IMAGES, *spec.shape), dtype=torch.uint8)
    data = Images(x, torch.arange(_IMAGES) % 10)
    classifier = Classifier(build_model("resnet18", spec, 0), spec, torch.device("cpu"))
    layers = loop.on_small_maps if with_shortcut else lambda _: {}
    with mock.patch.object(loop, "on_small_maps", layers):
        start = time.monotonic()
        list(loop.train(classifier, data, TrainingSettings(epochs=1, lr=0.003), 0, int, True))
        return time.monotonic() - start


def play_rounds(undo_in_coordinator, undo_in_clients, with_shortcut):
    """The seconds that a round of ten ResNet-18 clients takes."""

    def command(*arguments):
        python, _, _, *words = whole = fedgant_command(*arguments)
        return (
            whole if with_shortcut else [python, "-c", _SERVE.format(undo_in_coordinator), *words]
        )

    contender = partial(contenders.fedgant, prepare=None if with_shortcut else undo_in_clients)
    with mock.patch.object(contenders, "fedgant_command", command):
        return rounds.measure(contender, clients=10, rounds=8)["seconds"]


def _rounds_without(undo_in_coordinator, undo_in_clients=None):
    return partial(play_rounds, undo_in_coordinator, undo_in_clients), 3


def _use_new_files():
    def open_anew(path):
        path.unlink(missing_ok=True)
        return path.open("wb")

    transfers.open_to_overwrite = state_folder.open_to_overwrite = open_anew


SHORTCUTS = {
    "small-maps": (train_resnet, 15),
    "reused-files": _rounds_without(_NEW_FILES, _use_new_files),
    "large-chunks": _rounds_without("chunks.chunk_bytes = lambda _: chunks.CHUNK_BYTES"),
    "running-sum": _rounds_without("RunningSum.can_grow = lambda *_: False"),
    "crc-of-models": _rounds_without("blobs.Blobs.known_crc32 = lambda *_: None"),
}
"""Each with its number of trials."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SHORTCUTS, default=SHORTCUTS)
    rows = []
    for name in parser.parse_args().only:
        job, trials = SHORTCUTS[name]
        pairs = [(job(True), job(False)) for _ in range(trials)]
        gains = sorted(without / with_it - 1 for with_it, without in pairs)
        seconds = (f"{median(column):.2f}" for column in zip(*pairs, strict=True))
        rows.append([name, *seconds, f"{median(gains):.0%} ({gains[0]:.0%} to {gains[-1]:.0%})"])
    print_table(["Shortcut", "Seconds with", "Without", "Faster by"], rows)


if __name__ == "__main__":
    main()
