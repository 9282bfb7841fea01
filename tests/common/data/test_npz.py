import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

from fedgant.common.data.own import infer_classes, open_own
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
        {"x": X, "y": 2 - Y, "class_names": SPEC.classes[::-1]},
        {"x": [*X, X[0]], "y": [*Y, -1], "split": ["train"] * 8 + ["test"]},
        {"x": X, "y": Y, "split": 0.8},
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


@pytest.mark.parametrize(
    ("train", "test"), [("_train", "_test"), ("", "_test"), ("_train", "_val")]
)
def test_a_test_set_is_the_held_out_part_of_a_file(train, test, logged):
    np.savez(FILE, **{f"x{train}": X[:6], f"y{train}": Y[:6], f"x{test}": X[6:], f"y{test}": Y[6:]})
    assert len(open_own(FILE, SPEC)) == 6
    assert f"`x{test}` and `y{test}`" in logged[0]
    assert np.array_equal(open_own(FILE, SPEC, split="test").load().x[:, 0], X[6:])


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"pics": X, "y": Y}, "has no array `x`, only pics and y"),
        ({"images": X, "data": X, "y": Y}, "`images` and `data`, and any of them could be `x`"),
        ({"x": X / 127.5 - 1, "y": Y}, "from -1 to 1, so they seem to be normalised"),
        ({"x": X * np.nan, "y": Y}, "NaN"),
        ({"x": X.astype(int) * 257, "y": Y}, "from 0 to 65535. Set data.window"),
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
        ({"x": X, "y": np.eye(3)[Y] * (Y > 0)[:, None]}, "set data.task: multi-label(?!.*argmax)"),
        ({"x": X, "y": np.eye(2)[Y % 2]}, "have 2 columns, but this run has 3"),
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


def test_numbers_that_a_site_may_have_given_by_itself_are_spelt_out(logged):
    loaded(x=X, y=Y % 2)
    assert "taken as the run's own: 0 is 'bag' and 1 is 'caf\u00e9'" in logged[0]


def write_zeros(compression=zipfile.ZIP_DEFLATED, **members):
    """Each member is a shape, a type, and optionally another number of bytes than those give."""
    with zipfile.ZipFile(FILE, "w", compression, compresslevel=1) as archive:
        for key, (shape, dtype, *size) in members.items():
            with archive.open(f"{key}.npy", "w") as file:
                header = {"descr": dtype, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                file.write(bytes(size[0] if size else np.prod(shape) * np.dtype(dtype).itemsize))


FEW = {"x": ((2, 8, 8), "u1"), "y": ((2,), "u1")}
MANY = 12_000_000


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"y": ((MANY,), "u1")}, "2 images in `x` but 12,000,000 labels"),
        ({"y": ((2, MANY // 2), "u1")}, "too large for labels"),
        ({"y": ((2,), f"S{MANY // 2}")}, "too large for labels"),
        ({"y": ((2,), "u1", MANY)}, "is 2 bytes, but it unpacks to 12,000,000"),
        ({"x": ((2, 8, 8), "u1", MANY)}, "is 128 bytes, but it unpacks to 12,000,000"),
        ({"x": ((2, 9999, 9999), "u1", 9)}, "but it unpacks to 9"),
        ({"x": ((MANY, 1, 1), "u1"), "y": ((MANY,), "u1")}, "up to 10,000,000"),
        ({"x": ((2, 70_000, 90), "u1")}, "pixels are too many"),
        ({"compression": zipfile.ZIP_BZIP2}, "compressed in another way"),
    ],
)
def test_a_small_file_that_would_unpack_to_much_is_refused_unread(members, expected):
    write_zeros(**FEW | members)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=expected):
            open_own(FILE, SPEC)
        with pytest.raises(InputError):
            infer_classes([FILE])
        assert tracemalloc.get_traced_memory()[1] < MANY / 4
    finally:
        tracemalloc.stop()


def test_more_class_names_than_a_run_can_have_are_not_read():
    write_zeros(**FEW, classes=((MANY,), "S1"))
    tracemalloc.start()
    try:
        assert len(open_own(FILE, SPEC)) == 2
        assert tracemalloc.get_traced_memory()[1] < MANY / 4
    finally:
        tracemalloc.stop()
