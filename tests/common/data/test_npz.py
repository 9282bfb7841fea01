from pathlib import Path

import numpy as np
import pytest

from fedgant.common.data.own import open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures
from support.logs import collecting

SPEC = ImageSpec(classes=("bag", "caf\u00e9", "trouser"), shape=(1, 28, 28))
X, Y = pictures("bag", 8), np.arange(8) % 3
NAMES = np.array(SPEC.classes)[Y]
FILE = Path("site.npz")


def loaded(spec=SPEC, save=np.savez, **arrays):
    save(FILE, **arrays)
    images = open_own(FILE, spec).load()
    return images.x.numpy(), images.y.tolist()


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X[:, None], "y": Y[:, None]},
        {"x": X[..., None], "y": Y.astype(np.float32)},
        {"x": X[..., None].repeat(3, 3), "y": np.eye(3)[Y]},
        {"x": X[:, None].repeat(3, 1), "y": np.eye(3, dtype=bool)[Y]},
        {"x": X / 255, "y": NAMES},
        {"x": np.where(X == 0, -0.1, X / 255), "y": Y},
        {"x": np.stack([X, X, X, 0 * X], 3), "y": Y},
        {"x": (X / 255).astype(np.float16), "y": np.char.encode(NAMES, "utf-8")},
        {"x": X.astype(np.float32), "y": np.char.upper(NAMES)[:, None]},
        {"x": X.astype(">i8"), "y": Y.astype(str)},
        {"x": X.reshape(8, -1), "y": Y.astype(np.uint8)},
        {"x": np.asfortranarray(X), "y": Y, "save": np.savez_compressed},
        {"X": X, "Y": Y},
        {"images": X, "labels": Y, "ids": Y},
        {"arr_0": X, "arr_1": Y},
        {"x_train": X, "y_train": Y, "x_test": X[:2], "y_test": Y[:2]},
    ],
)
def test_every_way_of_saving_gives_the_same_images(arrays):
    x, y = loaded(**arrays)
    assert np.array_equal(x[:, 0], X)
    assert y == Y.tolist()


def test_every_level_survives_as_a_float():
    levels = np.arange(256, dtype=np.uint8).reshape(1, 1, 16, 16)
    spec = SPEC.model_copy(update={"shape": (1, 16, 16)})
    for dtype in (np.float16, np.float32, np.float64):
        assert np.array_equal(loaded(spec, x=(levels / 255).astype(dtype), y=[0])[0], levels)


def test_a_test_set_is_the_test_part_of_a_keras_file():
    np.savez(FILE, x_train=X[:6], y_train=Y[:6], x_test=X[6:], y_test=Y[6:])
    assert np.array_equal(open_own(FILE, SPEC, split="test").load().x[:, 0], X[6:])


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"pics": X, "y": Y}, "has no array `x`, only pics and y"),
        ({"images": X, "data": X, "y": Y}, "`images` and `data`, and any of them could be `x`"),
        ({"x": X / 127.5 - 1, "y": Y}, "from -1 to 1, so they seem to be normalised"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X.astype(int) * 257, "y": Y}, "from 0 to 6.554e.04. Scale them"),
        ({"x": np.zeros((8, 3, 9, 3)), "y": Y}, "channels could be first or last"),
        ({"x": np.zeros((8, 9, 9, 2)), "y": Y}, "1, 3 or 4 channels"),
        ({"x": np.zeros((8, 3072)), "y": Y}, "is 8x3072 .* flat rows"),
        ({"x": NAMES, "y": Y}, "For paths, use a .csv file"),
        ({"x": X, "y": Y[:7]}, "8 images in `x` but 7 labels"),
        ({"x": X[:0], "y": Y[:0]}, "is empty"),
        ({"x": X, "y": Y + 3}, "has the label 5"),
        ({"x": X, "y": Y + 1}, "count from 1"),
        ({"x": X, "y": Y - 1}, "label 0 is -1"),
        ({"x": X, "y": Y / 2}, "label 1 is 0.5"),
        ({"x": X, "y": np.eye(3)[Y] * 0.7 + 0.1}, "soft labels"),
        ({"x": X, "y": np.eye(2)[Y % 2]}, "one-hot with 2 columns, but this run has 3"),
        ({"x": X, "y": NAMES.astype(object)}, r"pickled .* y.astype\(str\)"),
        ({"x": X, "y": ["hat", "cap"] * 4}, "not classes of this run: 'cap' and 'hat'"),
    ],
)
def test_a_wrong_or_unclear_file_is_explained(arrays, expected):
    with pytest.raises(InputError, match=expected):
        loaded(**arrays)


def test_classes_named_by_numbers():
    spec = SPEC.model_copy(update={"classes": ("1", "2", "3")})
    for y in (Y, Y + 1, (Y + 1).astype(str)):
        assert loaded(spec, x=X, y=y)[1] == Y.tolist()
    np.savez(FILE, x=X, y=Y % 2 + 1)
    with collecting([]) as said:
        assert open_own(FILE, spec).labels.tolist() == (Y % 2 + 1).tolist()
    assert "They are taken as indices, so 1 is the class '2'" in said[0]
