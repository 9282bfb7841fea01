import hashlib
import io
import pickle
import struct
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torchvision

from fedgant.common.data.builtin import DEMO_FOLDER, open_builtin
from fedgant.common.errors import FedgantError, InputError


def test_the_demo_data_is_small_balanced_and_credited():
    train, spec = open_builtin("demo", "train", None)
    assert train.load().histogram(10) == [300] * 10
    assert len(open_builtin("demo", "test", None)[0]) == 2000
    assert (spec.shape, spec.classes[9]) == ((1, 28, 28), "Ankle boot")
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) <= 4_000_000
    assert "Zalando" in (DEMO_FOLDER / "LICENSE").read_text()


@pytest.mark.parametrize(
    ("name", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")]
)
def test_idx_files_in_torchvisions_layout(name, folder):
    pixels = np.random.default_rng(0).integers(256, size=(3, 1, 28, 28), dtype=np.uint8)
    raw = Path(folder, "raw")
    raw.mkdir(parents=True)
    images = struct.pack(">4I", 2051, 3, 28, 28) + pixels.tobytes()
    (raw / "train-images-idx3-ubyte").write_bytes(images)
    (raw / "train-labels-idx1-ubyte").write_bytes(struct.pack(">2I3B", 2049, 3, 7, 0, 9))
    loaded = open_builtin(name, "train", ".")[0].load()
    assert np.array_equal(loaded.x, pixels)
    assert loaded.y.tolist() == [7, 0, 9]

    (raw / "train-images-idx3-ubyte").write_bytes(images[:-1])
    with pytest.raises(InputError, match="incomplete or damaged"):
        open_builtin(name, "train", ".")


def publish_cifar(name, monkeypatch):
    """A small archive in the published format, which torchvision then fetches and checks."""
    random = np.random.default_rng(0)
    kind = getattr(torchvision.datasets, name.upper())
    count, key = (10, "labels") if name == "cifar10" else (100, "fine_labels")
    files = {
        file: {
            "data": random.integers(256, size=(4, 3072), dtype=np.uint8),
            key: random.integers(count, size=4).tolist(),
            "coarse_labels": [0] * 4,
        }
        for file, _ in kind.train_list + kind.test_list
    }
    files[kind.meta["filename"]] = {kind.meta["key"]: [f"class {n}" for n in range(count)]}
    archive, sums = Path(kind.filename).absolute(), {}
    with tarfile.open(archive, "w:gz") as tar:
        for file, content in files.items():
            data = pickle.dumps(content, protocol=2)
            entry = tarfile.TarInfo(f"{kind.base_folder}/{file}")
            entry.size, sums[file] = len(data), hashlib.md5(data).hexdigest()
            tar.addfile(entry, io.BytesIO(data))
    for listing in ("train_list", "test_list"):
        monkeypatch.setattr(kind, listing, [[f, sums[f]] for f, _ in getattr(kind, listing)])
    monkeypatch.setitem(kind.meta, "md5", sums[kind.meta["filename"]])
    monkeypatch.setattr(kind, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())

    fetches = []

    def fetch(url, root, filename, md5):
        fetches.append(url)
        Path(root, filename).write_bytes(archive.read_bytes())

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", fetch)
    return kind, archive, fetches


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_fetched_and_read_as_torchvision_reads_it(name, split, monkeypatch):
    kind, _, _ = publish_cifar(name, monkeypatch)
    source, spec = open_builtin(name, split, "data")
    expected = kind("data", train=split == "train")
    assert np.array_equal(source.load().x.permute(0, 2, 3, 1), expected.data)
    assert source.labels.tolist() == expected.targets
    assert (list(spec.classes), spec.shape, spec.augment) == (expected.classes, (3, 32, 32), True)


def test_clients_that_start_together_fetch_once(monkeypatch):
    _, _, fetches = publish_cifar("cifar10", monkeypatch)
    with ThreadPoolExecutor(4) as pool:
        sizes = pool.map(lambda _: len(open_builtin("cifar10", "train", None)[0]), range(4))
    assert (list(sizes), len(fetches)) == ([20] * 4, 1)


def test_a_failed_fetch_leaves_nothing_and_says_what_to_do(monkeypatch):
    _, archive, _ = publish_cifar("cifar10", monkeypatch)
    archive.unlink()
    with pytest.raises(FedgantError, match=r"(?s)could not be fetched.*data\.root"):
        open_builtin("cifar10", "train", "data")
    assert not [path for path in Path("data").iterdir() if path.is_dir()]


def test_every_class_name_can_be_a_folders():
    names = open_builtin("demo", "test", None)[1].classes
    assert [Path(name).name for name in names] == list(names)
