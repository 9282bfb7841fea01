from pathlib import Path

import numpy as np
import pytest
import torch

from fedgant.common.config.settings import Settings
from fedgant.common.data.own import (
    infer_classes,
    open_own,
    open_site,
)
from fedgant.common.data.site_names import identity, site_name
from fedgant.common.data.sites import check_sites
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder, write_npz
from support.states import plan_for

SPEC = ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28))


def test_the_class_list_decides_the_labels_when_a_site_lacks_a_class():
    images = open_own(write_folder("site", trouser=2, sneaker=1), SPEC).load()
    assert images.y.tolist() == [1, 2, 2]
    assert np.array_equal(images.x[1:, 0], pictures("trouser", 2))


def test_a_folder_and_an_npz_of_the_same_images_load_alike():
    folder = open_own(write_folder("site", bag=3, trouser=2), SPEC).load()
    array = open_own(write_npz("site.npz", bag=3, trouser=2), SPEC).load()
    assert torch.equal(folder.x, array.x)
    assert torch.equal(folder.y, array.y)


def test_a_site_needs_data_and_enough_of_it():
    with pytest.raises(InputError, match="There is no data at"):
        open_site(Path("site"), SPEC)
    with pytest.raises(InputError, match=r"holds 7 images\. A client needs at least 8"):
        open_site(write_npz("site.npz", bag=7), SPEC)


def test_the_problems_of_all_sites_are_named_at_once():
    sites = [write_folder(name, bag=70) for name in "ab"] + [write_folder("c", bag=8)]
    for file in ("a/bag/000.png", "a/bag/069.png", "b/bag/003.png"):
        Path(file).write_bytes(b"\x89PNG")
    Path("c/bag").rename("c/hat")
    with pytest.raises(InputError, match="has 4 problems") as caught:
        check_sites(sites, plan_for(Settings()))
    for culprit in ("a/bag/000.png", "a/bag/069.png", "b/bag/003.png", "'hat'"):
        assert culprit in str(caught.value)


def test_classes_are_inferred_from_all_sites_together():
    sites = [write_folder("a", trouser=1), write_folder("b", bag=1, trouser=1)]
    assert infer_classes(sites) == ("bag", "trouser")
    assert infer_classes([write_npz("c.npz", trouser=1)]) == ("0", "1", "2")


def test_a_site_is_named_after_its_data():
    paths = ("x/north/", "south.npz", "east.CSV", "sites:west")
    assert [site_name(Path(path)) for path in paths] == ["north", "south", "east", "west"]


def test_spellings_of_one_class_are_inferred_as_one():
    sites = [write_folder(name, bag=1, trouser=1) for name in "ab"]
    Path("a/bag").rename("a/Cafe\u0301")
    Path("b/bag").rename("b/caf\u00e9")
    Path("a/trouser").rename("a/TROUSER")
    assert infer_classes(sites) == ("caf\u00e9", "trouser")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["dog", "Cat", "cat"], ("cat", "dog")),
        (["a", "A", "b"], ("A", "a", "b")),
        (["10", "2.0", "2"], ("2", "10")),
        (np.eye(4)[:3], ("0", "1", "2", "3")),
    ],
)
def test_classes_are_inferred_from_labels(labels, classes):
    np.savez("site.npz", x=pictures("bag", 3), y=labels)
    assert infer_classes([Path("site.npz")]) == classes


def test_a_paths_identity_is_what_released_runs_recorded():
    assert identity(Path("a/../b")) == f"{Path.cwd()}/a/../b"
