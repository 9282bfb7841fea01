"""Local training beside the usual loop: the same model, images, settings and thread, in turns."""

import argparse
import itertools
import multiprocessing
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean, median

import torch
from torch.nn import functional
from torchvision import datasets, transforms

from benchmarks.scores.retraining import accuracy
from benchmarks.scores.tables import print_table
from fedgant.client.training.loop import train
from fedgant.common.config import catalogue
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data import own
from fedgant.common.data.builtin import open_builtin
from fedgant.common.data.partitions import draw_pool
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.devices import choose_device
from fedgant.common.plan import ImageSpec
from fedgant.common.process import keep_freed_memory

JOBS = {
    "cnn-mnist": ("cnn", "mnist", 20_000, TrainingSettings(epochs=2)),
    "cnn-cifar10": ("cnn", "cifar10", 10_000, TrainingSettings(epochs=5, lr=0.01)),
    "resnet18-cifar10": ("resnet18", "cifar10", 5_000, TrainingSettings(epochs=2, lr=0.003)),
}
_TEST_IMAGES = 5_000


def load(name, root, count):
    if name == "mnist":
        (training, spec), (test, _) = (open_builtin(name, s, root) for s in ("train", "test"))
    else:
        folder = root / "cifar10-jpeg"
        spec = ImageSpec(
            classes=own.infer_classes([folder / "test"]),
            shape=(3, 32, 32),
            mean=catalogue.CIFAR_MEAN,
            std=catalogue.CIFAR_STD,
            augment=True,
        )
        training, test = (own.open_own(folder / split, spec) for split in ("train", "test"))
    pools = draw_pool(training, "custom", count, 0), draw_pool(test, "custom", _TEST_IMAGES, 0)
    return spec, *(pool.load() for pool in pools)


def torchvision_set(spec, images):
    """torchvision's own class, holding these images as it would hold those from its files."""
    kind = datasets.CIFAR10 if spec.augment else datasets.MNIST
    dataset = kind.__new__(kind)
    dataset.target_transform, dataset.targets = None, images.y.tolist()
    dataset.data, steps = images.x[:, 0], [transforms.ToTensor()]
    if spec.augment:
        dataset.data = images.x.permute(0, 2, 3, 1).contiguous().numpy()
        steps[:0] = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()
        steps.append(transforms.Normalize(spec.mean, spec.std))
    dataset.transform = transforms.Compose(steps)
    return dataset


def usual_loop(model, *job):
    return in_our_layout(model.to(memory_format=torch.contiguous_format), *job)


def in_our_layout(model, spec, images, settings, seed, device):
    """The usual loop, on `cnn` as fedgant builds it: with its channels last."""
    torch.manual_seed(seed)
    loader = torch.utils.data.DataLoader(torchvision_set(spec, images), settings.batch_size, True)
    optimizer = torch.optim.SGD(model.to(device).parameters(), settings.lr, settings.momentum)
    model.train()
    for _ in range(settings.epochs):
        total = 0
        for x, y in loader:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x.to(device)), y.to(device))
            loss.backward()
            optimizer.step()
            total += loss.item()
        yield total


def fedgant_loop(model, spec, images, settings, seed, device):
    keep_freed_memory()
    return train(Classifier(model, spec, device), images, settings, seed, lambda: None, True)


def in_bfloat16(model, spec, images, settings, seed, device):
    mixed = settings.model_copy(update={"precision": "bfloat16"})
    return fedgant_loop(model, spec, images, mixed, seed, device)


LOOPS = {
    "The usual loop": usual_loop,
    "The same, channels last": in_our_layout,
    "fedgant": fedgant_loop,
    "fedgant, bfloat16": in_bfloat16,
}


def trial(job, title, root, seed, device):
    name, data, count, settings = JOBS[job]
    torch.set_num_threads(1)
    spec, images, test = load(data, root, count)
    model, device = build_model(name, spec, seed), choose_device(device)
    classifier, start = Classifier(model, spec, device), time.monotonic()
    list(LOOPS[title](model, spec, images, settings, seed, device))
    speed = settings.epochs * count / (time.monotonic() - start)
    return speed, accuracy(classifier.predict(test.x), test.y)


def applies(loop, job, device):
    if loop is in_bfloat16 and choose_device(device).type == "cpu":
        # Where the CPU lacks it, these trials alone would take hours.
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return loop is not in_our_layout or JOBS[job][0] == "cnn"


def measure(job, root, seeds, device):
    titles = [title for title, loop in LOOPS.items() if applies(loop, job, device)]
    speeds, accuracies = defaultdict(list), defaultdict(list)
    # A process for each, since fedgant's allocator settings would help the usual loop too.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for seed, title in itertools.product(seeds, titles):
            speed, found = pool.apply(trial, (job, title, root, seed, device))
            speeds[title].append(speed)
            accuracies[title].append(found)
    usual = median(speeds["The usual loop"])
    for title in titles:
        speed, found = median(speeds[title]), accuracies[title]
        spread = f"{fmean(found):.1%} ({min(found):.1%} to {max(found):.1%})"
        yield [job, title, f"{speed:,.0f}", f"{speed / usual:.2f}", spread]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    for job in arguments.only:
        rows = measure(job, arguments.data_root, arguments.seeds, arguments.device)
        print_table(["Job", "Loop", "Images a second", "Times", "Test accuracy"], list(rows))


if __name__ == "__main__":
    main()
