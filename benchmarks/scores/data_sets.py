"""The three data sets, and the small CNN that every federation trains."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fedgant.common.config import catalogue
from fedgant.common.data.builtin import open_builtin
from fedgant.common.data.images import Images, Source
from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.seeds import derive_seed

ROOT_VARIABLE = "FEDGANT_BENCHMARK_DATA"
"""Worker processes find the data through this."""

_TRUTH_IMAGES = 5000
_VALIDATION_IMAGES = 3000


@dataclass(frozen=True)
class DataSet:
    spec: ImageSpec
    train: Source
    test: Images
    """What the truth is measured on."""
    validation: Images
    """Other real test images, for the scores that need some."""


@cache
def open_data_set(name):
    root = os.getenv(ROOT_VARIABLE, "")
    if name == "cifar10":
        folder = Path(root, "cifar10-jpeg")
        spec = ImageSpec(
            classes=infer_classes([folder / "train"]),
            shape=(3, 32, 32),
            mean=catalogue.CIFAR_MEAN,
            std=catalogue.CIFAR_STD,
        )
        train, test = (open_own(folder / split, spec) for split in ("train", "test"))
    else:
        (train, spec), (test, _) = (open_builtin(name, s, root) for s in ("train", "test"))
        spec = spec.model_copy(update={"mean": (0.5,), "std": (0.5,)})
    order = np.random.RandomState(0).permutation(len(test))
    held_out, validation = order[:_TRUTH_IMAGES], order[-_VALIDATION_IMAGES:]
    return DataSet(spec, train, test.select(held_out).load(), test.select(validation).load())


def small_cnn(spec, seed):
    """52,266 parameters on MNIST. Strides in place of pooling make it twice as quick to train."""
    torch.manual_seed(derive_seed(seed, "initial model"))
    channels, height, width = spec.shape
    model = nn.Sequential(
        nn.Conv2d(channels, 8, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(height * width, 64),
        nn.ReLU(),
        nn.Linear(64, len(spec.classes)),
    )
    # From torch's default start, small clients stall on a plateau for a time that depends on the
    # seed. Kaiming's start avoids that, so the truth is more about the data and less about luck.
    for layer in (module for module in model if hasattr(module, "weight")):
        is_last = layer is model[-1]
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear" if is_last else "relu")
        nn.init.zeros_(layer.bias)
    return Classifier(model, spec, torch.device("cpu"))
