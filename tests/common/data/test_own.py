from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fedgant.common.data.own import infer_classes, open_own, open_site, site_name
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder, write_npz

SPEC = ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28))
X, Y = pictures("bag", 8), np.zeros(8, int)


def test_the_class_list_decides_the_labels_when_a_site_lacks_a_class():
    images = open_own(write_folder("site", trouser=2, sneaker=1), SPEC).load()
    assert images.y.tolist() == [1, 2, 2]
    assert np.array_equal(images.x[1:, 0], pictures("trouser", 2))


def test_a_folder_and_an_npz_of_the_same_images_load_alike():
    folder = open_own(write_folder("site", bag=3, trouser=2), SPEC).load()
    array = open_own(write_npz("site.npz", bag=3, trouser=2), SPEC).load()
    assert torch.equal(folder.x, array.x)
    assert torch.equal(folder.y, array.y)


def test_litter_in_a_folder_is_ignored():
    site = write_folder("site", bag=2)
    for litter in (".DS_Store", "bag/._000.png", "bag/Thumbs.db", ".ipynb_checkpoints/a.png"):
        (site / litter).parent.mkdir(exist_ok=True)
        (site / litter).write_bytes(b"not an image")
    assert len(open_own(site, SPEC).load()) == 2


@pytest.mark.parametrize(
    "image",
    [
        Image.new("RGB", (100, 60), (200, 200, 200)),
        Image.new("RGBA", (9, 9), (200, 200, 200, 255)),
        Image.new("L", (28, 28), 200).convert("P"),
        Image.new("I;16", (28, 28), 200 * 257),
    ],
    ids=lambda image: image.mode,
)
def test_images_are_converted_to_the_runs_shape(image):
    Path("site/bag").mkdir(parents=True)
    image.save("site/bag/a.PNG")
    x = open_own(Path("site"), SPEC).load().x
    assert (x.shape, x.unique().tolist()) == ((1, 1, 28, 28), [200])


@pytest.mark.parametrize("x", [X[:, None], X[..., None], X[..., None].repeat(3, 3)])
def test_an_npz_may_have_its_channels_first_or_last(x):
    np.savez("site.npz", x=x, y=Y)
    assert np.array_equal(open_own(Path("site.npz"), SPEC).load().x[:, 0], X)


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"images": X, "y": Y}, "has no array `x`, only images and y"),
        ({"x": X / 255, "y": Y}, "is float64, not uint8"),
        ({"x": X.reshape(8, -1), "y": Y}, "is 8x784"),
        ({"x": X, "y": Y[:7]}, "8 images in `x` but 7 labels"),
        ({"x": X, "y": Y + 3}, "has the label 3"),
        ({"x": X, "y": Y - 1}, "a whole number from 0"),
        ({"x": X, "y": Y.astype(object)}, "Cannot read `y`"),
        ({"x": X[:7], "y": Y[:7]}, "holds 7 images. A client needs at least 8"),
    ],
)
def test_a_wrong_npz_is_explained(arrays, expected):
    np.savez("site.npz", **arrays)
    with pytest.raises(InputError, match=expected):
        open_site(Path("site.npz"), SPEC)


def test_a_wrong_folder_is_explained():
    site = Path("site")
    with pytest.raises(InputError, match="There is no data at"):
        open_own(site, SPEC)
    site.mkdir()
    with pytest.raises(InputError, match="no images in class folders"):
        open_own(site, SPEC)
    write_folder(site, bag=2)
    (site / "bag/001.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match=r"Cannot read the image site/bag/001\.png"):
        open_own(site, SPEC).load()
    (site / "bag").rename(site / "Bags")
    with pytest.raises(InputError, match="not classes of this run: 'Bags'"):
        open_own(site, SPEC)


def test_classes_are_inferred_from_all_sites_together():
    sites = [write_folder("a", trouser=1), write_folder("b", bag=1, trouser=1)]
    assert infer_classes(sites) == ("bag", "trouser")
    assert infer_classes([write_npz("c.npz", trouser=1)]) == ("0", "1", "2")


def test_a_site_is_named_after_its_data():
    assert [site_name(Path(path)) for path in ("x/north/", "south.npz")] == ["north", "south"]
