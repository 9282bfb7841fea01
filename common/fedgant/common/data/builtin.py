"""The built-in data sets, read from torchvision's layout and fetched when they are missing."""

import contextlib
import io
import lzma
import pickle
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from fedgant.common import logs
from fedgant.common.config import catalogue
from fedgant.common.data import cache
from fedgant.common.data.images import Source, Split
from fedgant.common.data.pixels import Pixels
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.plan import ImageSpec

_logger = logs.get_logger(__name__)


DEMO_FOLDER = Path(__file__).with_name("demo")


def open_builtin(name: str, split: Split, root: str | Path | None) -> tuple[Source, ImageSpec]:
    folder = DEMO_FOLDER if name == "demo" else _fetch(name, _root_or_cache(root))
    try:
        if name.startswith("cifar"):
            return _read_cifar(folder, name, split)
        return _read_mnist_like(folder, name, split)
    except (OSError, ValueError, KeyError, EOFError, struct.error, pickle.PickleError) as error:
        raise InputError(
            f"The copy of {name} in {folder} is incomplete or damaged ({error}). "
            "Delete that folder, and it will be fetched again."
        ) from None


def _root_or_cache(root: str | Path | None) -> Path:
    return Path(root or cache.user_folder()).expanduser()


def _fetch(name: str, root: Path) -> Path:
    download = catalogue.DOWNLOADS[name]
    folder = root / download.folder
    if folder.exists():
        return folder
    import torchvision

    _logger.info(f"Fetching {name} into {root}")
    try:
        root.mkdir(parents=True, exist_ok=True)
        # torchvision takes no lock and writes in place, so it works in a folder of its own.
        with FileLock(root / f".{name}.lock"), tempfile.TemporaryDirectory(dir=root) as scratch:
            if not folder.exists():
                with contextlib.redirect_stderr(io.StringIO()):
                    getattr(torchvision.datasets, download.torchvision_class)(
                        scratch, download=True
                    )
                Path(scratch, download.folder).rename(folder)
    except (OSError, RuntimeError) as error:
        raise FedgantError(
            f"There is no {folder}, and {name} could not be fetched: "
            f"{' '.join(str(error).split())}\nIf you have a copy, give the folder that holds "
            f"{download.folder}/ as data.root, or as --data-root on a client."
        ) from None
    return folder


def _read_mnist_like(folder: Path, name: str, split: Split) -> tuple[Source, ImageSpec]:
    def read(part: str) -> Pixels:
        file = f"{'train' if split == 'train' else 't10k'}-{part}-ubyte"
        if name == "demo":
            return _parse_idx(lzma.decompress((folder / f"{file}.xz").read_bytes()))
        return _parse_idx((folder / "raw" / file).read_bytes())

    classes = catalogue.DIGIT_CLASSES if name == "mnist" else catalogue.FASHION_CLASSES
    labels = read("labels-idx1").astype(np.int64)
    pixels = read("images-idx3").reshape(len(labels), 1, 28, 28)
    return Source(labels, pixels.__getitem__), ImageSpec(classes=classes, shape=(1, 28, 28))


def _parse_idx(content: bytes) -> Pixels:
    (rank,) = struct.unpack_from("3xB", content)
    shape = struct.unpack_from(f">{rank}I", content, 4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def _read_cifar(folder: Path, name: str, split: Split) -> tuple[Source, ImageSpec]:
    def read(file: str) -> Any:
        # CIFAR is published as pickles. These are the user's own, or were checked when fetched.
        return pickle.loads((folder / file).read_bytes(), encoding="latin1")

    if name == "cifar10":
        files = [f"data_batch_{n}" for n in range(1, 6)] if split == "train" else ["test_batch"]
        classes, labels_key = read("batches.meta")["label_names"], "labels"
    else:
        files = [split]
        classes, labels_key = read("meta")["fine_label_names"], "fine_labels"
    batches = [read(file) for file in files]
    labels = np.concatenate([batch[labels_key] for batch in batches]).astype(np.int64)
    pixels = np.concatenate([batch["data"] for batch in batches]).reshape(len(labels), 3, 32, 32)
    spec = ImageSpec(
        classes=classes,
        shape=(3, 32, 32),
        mean=catalogue.CIFAR_MEAN,
        std=catalogue.CIFAR_STD,
        augment=True,
    )
    return Source(labels, pixels.__getitem__), spec
