import io
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedgant.common.data import cache, parquet, parquet_files
from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder

SPEC = ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28))
MULTI = SPEC.model_copy(update={"task": "multi-label"})
X = pictures("bag", 6)
NAMES = {"names": ["trouser", "bag", "sneaker"], "_type": "ClassLabel"}


def encoded(pixels, kind="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def cells(images):
    return [{"bytes": encoded(pixels), "path": None} for pixels in images]


def write(path="site.parquet", features=None, images=X[:3], **columns):
    """Writes a file with the schema and metadata that `datasets` 5.2 gives one."""
    features = {"image": {"_type": "Image"}, **({"label": NAMES} if features is None else features)}
    table = pa.table(({} if images is None else {"image": cells(images)}) | columns)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata(metadata), path, row_group_size=2)
    return Path(path)


def loaded(path, split="train", spec=SPEC):
    """Which of X each image is, and the labels."""
    images = open_own(path, spec, split).load()
    known = [pixels.tobytes() for pixels in X]
    return [known.index(x.numpy().tobytes()) for x in images.x], images.y.tolist()


def with_paths(column):
    write_folder("photos", bag=3)
    return write(images=None, label=[0, 1, 2], image=[*map(column, range(3))])


@pytest.mark.parametrize(
    "make",
    [
        lambda: write(label=[0, 1, 2]),
        lambda: write(features={"breed": NAMES}, breed=[0, 1, 2], age=[5, 6, 7]),
        lambda: write(features={}, label=["trouser", "bag", "sneaker"], embedding=[[0.5]] * 3),
        lambda: write(
            features={}, label=pa.array(["trouser", "bag", "sneaker"]).dictionary_encode()
        ),
        lambda: write(
            features={}, bag=[0, 1, 0], sneaker=[0.0, 0.0, 1.0], trouser=[True, False, False]
        ),
        lambda: write(images=None, label=[0, 1, 2], jpg=[*map(encoded, X[:3])]),
        lambda: write(label=[0, 1, 2], mask=cells(X[3:])),
        lambda: with_paths(lambda n: f"photos/bag/00{n}.png"),
        lambda: with_paths(lambda n: f"00{n}"),
        lambda: with_paths(
            lambda n: pa.scalar(
                {"bytes": None, "path": f"photos/bag/00{n}.png"},
                pa.struct({"bytes": pa.binary(), "path": pa.string()}),
            )
        ),
    ],
)
def test_every_layout_gives_the_images_and_matches_labels_by_name(make):
    path = make()
    assert loaded(path) == ([0, 1, 2], [2, 0, 1])
    assert infer_classes([path]) == SPEC.classes


def test_of_two_columns_of_classes_the_runs_own_is_used():
    features = {"fine_label": {"names": ["a", "b"]}, "coarse_label": NAMES}
    path = write(features=features, fine_label=[0, 1, 0], coarse_label=[0, 1, 2])
    assert (infer_classes([path]), loaded(path)[1]) == (("a", "b"), [2, 0, 1])


def test_unlabelled_rows_are_left_out(logged):
    assert loaded(write(label=[-1, 1, None])) == ([1], [0])
    assert "as not labelled: 2 images" in logged[0]
    assert loaded(write(features={}, label=[0, -1, 2])) == ([0, 2], [0, 2])


@pytest.mark.parametrize(
    "columns",
    [
        {"features": {"labels": {"feature": NAMES, "_type": "List"}}, "labels": [[1, 2], [], [0]]},
        {"features": {"found": [NAMES]}, "found": [[1, 2], [], [0]], "age": [1, 2, 3]},
        {"features": {}, "labels": [["bag", "sneaker"], [], ["trouser"]]},
        {"features": {}, "labels": [[1.0, 1.0, 0.0], [0.0] * 3, [0.0, 0.0, 1.0]]},
        {"features": {}, "labels": ["bag|sneaker", None, "trouser|trouser"]},
        {"features": {}, "bag": [1, 0, 0], "sneaker": [1, None, 0], "trouser": [0, 0, 1]},
    ],
)
def test_multi_label_columns(columns):
    path = write(**columns)
    assert loaded(path, spec=MULTI)[1] == [[1, 1, 0], [0, 0, 0], [0, 0, 1]]
    assert len(infer_classes([path], "multi-label")) == 3
    with pytest.raises(InputError, match=r"set data\.task: multi-label"):
        loaded(path)


def hub(test_labels=(0,)):
    write("hub/data/train-00001-of-00002.parquet", images=X[3:4], label=[1], patient_id=[8])
    write("hub/data/train-00000-of-00002.parquet", label=[0, 1, 2], patient_id=[7, 7, 8])
    write("hub/data/validation-00000-of-00001.parquet", images=X[4:5], label=[2], patient_id=[9])
    write("hub/data/test-00000-of-00001.parquet", images=X[5:], label=test_labels, patient_id=[7])
    write("hub/.cache/train-00000-of-00002.parquet", label=[0, 0, 0])
    Path("hub/README.md").touch()
    return Path("hub")


def test_a_folder_of_shards_is_split_by_their_names(logged):
    assert loaded(hub()) == loaded(Path("hub/data")) == ([0, 1, 2, 3], [2, 0, 1, 0])
    assert loaded(Path("hub"), "test") == ([5], [2])
    groups = open_own(Path("hub"), SPEC).groups
    assert groups[0] == groups[1] != groups[2] == groups[3]
    assert "puts 1 group on both sides" in "".join(logged)
    assert loaded(hub(test_labels=[-1]), "test") == ([4], [1])


def test_a_split_column_holds_within_a_training_file():
    write("hub/train.parquet", label=[0, 1, 2], split=["train", "val", "train"])
    write("hub/test.parquet", images=X[5:], label=[0])
    assert [loaded(Path("hub"), split)[0] for split in ("train", "validation")] == [[0, 2], [1]]


def test_a_file_of_the_other_split_is_warned_of(logged):
    loaded(write("test-00000-of-00001.parquet", label=[0, 1, 2]))
    loaded(write("train-00000-of-00001.parquet", label=[0, 1, 2]), "test")
    assert "is trained on, though" in logged[0]
    assert "are marked for training" in logged[1]


def test_class_folders_with_a_parquet_file_beside_them_stay_class_folders():
    write_folder("site", bag=2)
    write("site/metadata.parquet", label=[0, 1, 2])
    assert loaded(Path("site")) == ([0, 1], [0, 0])


def test_large_files_go_through_the_disk_cache_in_any_order(monkeypatch):
    monkeypatch.setattr(cache, "LARGE_BYTES", 100)
    source = open_own(hub(), SPEC)
    assert np.array_equal(source.select(np.array([3, 0, 2])).load().x[:, 0], X[[3, 0, 2]])
    assert (loaded(Path("hub"))[0], loaded(Path("hub"), "test")[0]) == ([0, 1, 2, 3], [5])
    with monkeypatch.context() as patched:
        patched.delattr(parquet_files.ParquetFile, "images")
        assert loaded(Path("hub"))[0] == [0, 1, 2, 3]
    write("hub/data/train-00001-of-00002.parquet", images=X[4:5], label=[1])
    assert loaded(Path("hub"))[0] == [0, 1, 2, 4]


def other_names():
    write("hub/a.parquet", label=[0, 1, 2])
    return write("hub/b.parquet", {"label": {"names": ["x", "y", "z"]}}, label=[0, 1, 2]).parent


def holding(content):
    Path("site.parquet").write_bytes(content)
    return Path("site.parquet")


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: holding(b""), "it is damaged, or no Parquet file"),
        (lambda: holding(write(label=[0, 1, 2]).read_bytes()[:-9]), "it is damaged"),
        (lambda: holding(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda: write(images=None, label=[0], text=["a"]), "has no column of images"),
        (lambda: write(images=X[:0], label=[]), "There are no images"),
        (lambda: write(), "labels of site.parquet are missing"),
        (lambda: write(label=[-1] * 3), "No image in site.parquet is labelled"),
        (lambda: write(label=[0, 1, 3]), "has the label 3, but names only 3"),
        (lambda: write(features={}, label=["bag", "hat", "bag"]), "row 1: 'hat' is not a class"),
        (
            lambda: write(images=None, label=[0, 1], image=[encoded(X[0]), b"x"]),
            r"site.parquet:image\[1\]: it is damaged",
        ),
        (
            lambda: write(images=None, label=[0, 1], image=[*cells(X[:1]), None]),
            r"image\[1\]: it is empty",
        ),
        (other_names, "different class names for `label`"),
        (
            lambda: [write(f"hub/{n}/train.parquet", label=[0] * 3) for n in "ab"] and Path("hub"),
            "in hub/a and hub/b",
        ),
    ],
)
def test_unusable_files_are_explained(make, expected):
    with pytest.raises(InputError, match=expected):
        loaded(make())


def test_too_many_rows_are_refused_unread():
    pq.write_table(pa.table({"label": np.zeros(2_000_001, np.int8)}), "site.parquet")
    with pytest.raises(InputError, match="is too large"):
        loaded(Path("site.parquet"))


def test_a_column_of_reports_is_passed_over_and_too_many_labels_are_refused(monkeypatch):
    monkeypatch.setattr(parquet, "MAX_TABLE_BYTES", 1000)
    assert loaded(write(label=[0, 1, 2], report=["x" * 2_000_000, "", ""]))[0] == [0, 1, 2]
    monkeypatch.setattr(parquet, "MAX_TABLE_CELLS", 8)
    with pytest.raises(InputError, match="is too large"):
        loaded(write(features={}, labels=[[0, 1, 0]] * 3), spec=MULTI)


def test_no_damage_to_the_footer_ends_the_process():
    content = write(images=X[:1], label=[0]).read_bytes()
    footer = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    refused = 0
    for place in range(footer, footer + 260):
        try:
            loaded(holding(content[:place] + b"\0" + content[place + 1 :]))
        except InputError:
            refused += 1
    assert refused


def array_file(values):
    np.savez("site.npz", x=values[None], y=[0])
    return Path("site.npz")


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
@pytest.mark.parametrize(
    "make",
    [
        array_file,
        lambda values: [(values, 0)],
        lambda values: [{"image": Image.fromarray(values), "label": 0}],
        lambda values: write(images=None, label=[1], image=[encoded(values, "TIFF")]),
    ],
)
def test_the_window_reaches_deep_images_in_every_form(make, dtype):
    values = np.tile(np.array([900, 1000, 1200, 2020, 4000], dtype), (5, 1))
    spec = SPEC.model_copy(update={"shape": (1, 5, 5), "window": (1000, 2020)})
    assert open_own(make(values), spec).load().x[0, 0, 0].tolist() == [0, 0, 50, 255, 255]
