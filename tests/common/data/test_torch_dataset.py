import random
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fedgant.common.data.own import infer_classes, open_files, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder
from support.logs import collecting

SPEC = ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28))
X, Y = pictures("bag", 4), [0, 2, 1, 2]


class Stream(IterableDataset):
    def __iter__(self):
        yield from zip(X, Y, strict=True)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(X)[:, None], torch.tensor(Y)),
        TensorDataset(torch.tensor(X)[..., None] / 255, torch.eye(3)[Y]),
        [(Image.fromarray(x).convert("RGB"), SPEC.classes[y]) for x, y in Stream()],
        [{"image": x / 255, "label": np.array([y])} for x, y in Stream()],
        Stream(),
    ],
)
def test_every_kind_of_item_gives_the_same_images(dataset, logged):
    images = open_own(dataset, SPEC).load()
    assert logged == []
    assert np.array_equal(images.x[:, 0], X)
    assert images.y.tolist() == Y


def test_a_datasets_own_classes_are_matched_by_name():
    one = ImageFolder(write_folder("a", sneaker=1, trouser=2), transforms.ToTensor())
    other = ImageFolder(write_folder("b", bag=1, trouser=1))
    assert torch.equal(open_own(one, SPEC).load().x, open_own(Path("a"), SPEC).load().x)
    assert open_own(one, SPEC).labels.tolist() == [1, 2, 2]
    mixed = Subset(ConcatDataset([one, other]), [4, 3, 0])
    assert open_own(mixed, SPEC).labels.tolist() == [2, 0, 1]
    assert infer_classes([mixed]) == infer_classes([one, other]) == SPEC.classes
    counted = SPEC.model_copy(update={"classes": ("0", "1")})
    assert open_own(one, counted).labels.tolist() == [0, 1, 1]


def test_random_transforms_repeat_and_leave_the_users_generators_alone():
    def shaken(image):
        shift = random.randrange(9), np.random.randint(9) + int(torch.randint(9, ()))
        return np.roll(image, shift, (0, 1))

    def draws_after(seed, work):
        for start in (random.seed, np.random.seed, torch.manual_seed):
            start(seed)
        work()
        return random.random(), np.random.rand(), float(torch.rand(()))

    dataset, said, prints = ImageFolder(write_folder("a", bag=4), shaken), [], []

    def read():
        with collecting(said):
            prints.append(open_own(dataset, SPEC).load().fingerprint(""))

    for seed in (1, 2):
        assert draws_after(seed, read) == draws_after(seed, list)
    assert prints[0] == prints[1]
    assert "set data.augment" in said[0]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ([(X[0], 0), (X[1] / 127.5 - 1, 0)], "item 1 .* normalised already.* data.mean"),
        ([(X[0] / 1, 0), (X[1] / 255, 0)], "item 1 .* 0 to 1, but item 0's to 255.* data.window"),
        ([X[0]], "should be a pair"),
        ([("a.png", 0)], "its image is a str"),
        ([(X[0], -1)], "its label is -1"),
        ([(X[0], 3)], "has the label 3"),
        ([(X[0], "hat")], "not classes of this run: 'hat'"),
        ([], "no images"),
        (DataLoader(Stream()), "loader.dataset"),
        (None, "not a NoneType"),
    ],
)
def test_a_wrong_dataset_is_explained(dataset, expected):
    with pytest.raises(InputError, match=expected):
        open_own(dataset, SPEC)


@pytest.fixture
def module(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab.py").write_text(
        "import numpy\n"
        "def good(): return [(numpy.full((9, 9), 0.2), 2)]\n"
        "def bad():\n"
        "    yield from good()\n"
        "    raise KeyError('scan 7')\n"
    )
    yield
    sys.modules.pop("lab", None)


def test_a_factory_is_imported_from_the_working_directory(module):
    images = open_own(Path("lab:good"), SPEC).load()
    assert (images.x.unique().tolist(), images.y.tolist()) == ([51], [2])
    with pytest.raises(InputError, match="item 1 of lab:bad: KeyError: 'scan 7'"):
        open_own(Path("lab:bad"), SPEC)
    with pytest.raises(InputError, match="No module named 'lob'"):
        open_own(Path("lob:good"), SPEC)


def test_a_folder_with_a_colon_is_a_folder(module):
    assert open_own(write_folder("lab:good", bag=2), SPEC).labels.tolist() == [0, 0]


def test_a_path_that_the_coordinator_names_is_never_imported(module):
    with pytest.raises(InputError, match=r"data\.train cannot be code"):
        open_files(Path() / "lab:good", SPEC)
    assert "lab" not in sys.modules


def with_attributes(labels=(0, 1, 1, 1), **attributes):
    return type("Site", (list,), attributes)(zip(X, labels, strict=True))


OWN = ["trouser", "sneaker"]
INDICES = {"trouser": 0, "sneaker": 1}


@pytest.mark.parametrize(
    "attributes",
    [
        {"class_to_idx": INDICES},
        {"classes": sorted(OWN), "class_to_idx": INDICES},
        {"classes": OWN, "class_to_idx": {"n01": 0, "n02": 1}},
        {"classes": INDICES},
        {"classes": [*OWN, "sneaker"]},
        {"CLASSES": OWN},
        {"labels_map": dict(enumerate(OWN))},
        {"_index_to_name": OWN, "class_names": property(lambda _: 1 / 0)},
        {"id2label": dict(enumerate(OWN))},
        {"class_names": np.array(OWN)},
        {"features": {"label": SimpleNamespace(names=OWN)}},
        {"info": {"label": {"0": "trouser", "1": "sneaker"}}},
    ],
)
def test_a_datasets_names_are_found_wherever_libraries_keep_them(attributes):
    dataset = with_attributes(**attributes)
    assert open_own(dataset, SPEC).labels.tolist() == [2, 1, 1, 1]
    assert open_own(Subset(dataset, [1, 0]), SPEC).labels.tolist() == [1, 2]
    assert infer_classes([dataset]) == ("sneaker", "trouser")


@pytest.mark.parametrize(
    "attributes",
    [
        {"classes": [0, 1, 2]},
        {"label_names": ["sneaker", "bag"] * 3},
        {"label_map": {7: 0, 9: 1, 11: 2}},
        {"categories": [{"id": 1}, {"id": 2}]},
    ],
)
def test_what_does_not_name_the_classes_leaves_the_indices_alone(attributes, logged):
    assert open_own(with_attributes(Y, **attributes), SPEC).labels.tolist() == Y
    assert not logged


def test_class_names_that_are_numbers_are_the_runs_indices():
    assert open_own(with_attributes(classes=["0", "2"]), SPEC).labels.tolist() == [0, 2, 2, 2]


def test_names_that_cannot_be_matched_or_trusted_get_a_warning(logged):
    assert open_own(with_attributes(Y, class_names=list("cba")), SPEC).labels.tolist() == Y
    assert "matched by their order: 'c' is 'bag'" in logged[0]
    open_own(with_attributes(dataset=with_attributes(classes=OWN)), SPEC)
    assert "inside it, 0 is 'trouser', which is 2 in this run" in logged[1]
    with pytest.raises(InputError, match="'hat' and 'cap', are not classes of this run"):
        open_own(with_attributes(class_names=["hat", "cap"]), SPEC)


def test_items_marked_for_testing_are_not_trained_on():
    marks = ["train", "test", "train", "train"]
    dataset = [{"image": x, "label": y, "split": s} for x, y, s in zip(X, Y, marks, strict=True)]
    assert np.array_equal(open_own(dataset, SPEC).load().x[:, 0], X[[0, 2, 3]])
    assert open_own(dataset, SPEC, "test").labels.tolist() == [2]
