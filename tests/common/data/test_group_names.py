from pathlib import Path

import numpy as np
import pytest
import torch

from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import write_folder
from support.dicoms import save_dicom

SPEC = ImageSpec(classes=("bag", "trouser"), shape=(1, 28, 28))
X = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)
Y = np.array([0, 1, 0, 1])


def table(headings, *rests):
    if not Path("site").exists():
        write_folder("site", bag=len(rests))
    rows = [f"bag/{number:03}.png,{rest}" for number, rest in enumerate(rests)]
    (path := Path("site/labels.csv")).write_text("\n".join([f"path,{headings}", *rows]))
    return path


def npz(**arrays):
    np.savez("site.npz", **arrays)
    return Path("site.npz")


def pattern(data, split="train"):
    """For each image, the first image of its group."""
    groups = open_own(data, SPEC, split).load().groups
    return None if groups is None else [groups.tolist().index(one) for one in groups.tolist()]


def warnings(logged):
    return [line for line in logged if line.startswith("Warning")]


@pytest.mark.parametrize(
    "heading",
    ["group", "patient", "patient_id", "subject", "Patient ID", "PatientID", "subject_id"],
)
def test_a_tables_group_column_is_found_as_people_spell_it(heading, logged):
    assert pattern(table(f"{heading},finding", "P1,bag", "P2,bag", "P1,trouser")) == [0, 1, 0]
    assert not logged


def test_one_id_is_one_group_however_it_was_saved():
    ids = ["007", "7", "7.0", "70", "ab1", " AB1"]
    assert pattern(table("label,patient", *(f"bag,{one}" for one in ids))) == [0, 0, 0, 3, 4, 4]
    in_table = open_own(Path("site/labels.csv"), SPEC).groups[0]
    assert open_own(npz(x=X, y=Y, groups=[7.0, 8, 8, np.nan]), SPEC).groups[0] == in_table


def test_blanks_are_groups_of_their_own_with_a_warning(logged):
    rows = ["bag,", "bag,NA", "bag,Smith", "bag,NA", "bag,Smith"]
    assert pattern(table("label,patient", *rows)) == [0, 1, 2, 3, 2]
    assert "`patient` is blank for 3 images" in logged[0]


def test_ids_that_a_spreadsheet_has_rounded_are_warned_of(logged):
    pattern(table("label,patient", "bag,9.87654E+11", "bag,9.87654E+11"))
    assert "has rounded the `patient` of 2 images" in logged[0]
    assert "9.87" not in logged[0]


def test_of_several_columns_the_patient_is_used_and_a_difference_is_said(logged):
    assert pattern(table("label,subject,patient_id", "bag,a,1", "bag,b,2", "bag,a,1")) == [0, 1, 0]
    assert not logged
    assert pattern(table("label,group,patient_id", "bag,a,1", "bag,a,2", "bag,a,1")) == [0, 1, 0]
    assert "`patient_id` is taken to say which images belong together, and not `group`" in logged[0]


@pytest.mark.parametrize(
    ("headings", "rows", "classes"),
    [
        ("group", ["case", "control"], ("case", "control")),
        ("subject", ["cat", "dog"], ("cat", "dog")),
        ("control,patient", ["1,0", "0,1"], ("control", "patient")),
        ("patient", ["yes", "no"], ("no", "yes")),
        ("group,solo,target", ["1,0,0", "0,1,0", "0,0,1"], ("group", "solo", "target")),
        ("cat,dog,patient_id", ["1,0,0", "0,1,1"], ("cat", "dog")),
    ],
)
def test_a_column_that_holds_the_labels_is_no_group(headings, rows, classes):
    assert infer_classes([table(headings, *rows)]) == classes


def test_patient_ids_alone_are_classes_with_a_warning_unless_the_run_has_others(logged):
    data = table("patient_id", "Smith", "Jones", "Lee")
    with pytest.raises(InputError, match=r"labels of .* are missing") as caught:
        open_own(data, SPEC)
    assert "Smith" not in str(caught.value)
    spec = SPEC.model_copy(update={"classes": infer_classes([data])})
    assert open_own(data, spec).labels.tolist() == [2, 0, 1]
    assert "each patient is a class" in logged[0]


@pytest.mark.parametrize(
    "groups",
    [[5, 6, 5, 7], ["a", "b", "a", "c"], [b"a", b"\xff", b"a", b"c"], [[5], [6], [5], [7]]],
)
def test_an_npz_has_groups_of_numbers_or_text(groups, logged):
    assert pattern(npz(x=X, y=Y, groups=groups)) == [0, 1, 0, 3]
    assert not logged


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"groups": [1, 2, 3]}, "4 images in `x` but 3 groups"),
        ({"groups": np.array(["a", 1, None, 2], object)}, "holds Python objects"),
        ({"groups": np.ones((4, 2))}, "one number or one name"),
        ({"groups_test": [1, 2, 3, 4]}, "`groups_test` cannot be its own"),
    ],
)
def test_groups_that_cannot_be_used_are_warned_of(arrays, expected, logged):
    assert pattern(npz(x=X, y=Y, **arrays)) is None
    assert expected in warnings(logged)[0]


@pytest.mark.parametrize("kind", [torch.tensor, np.float32, lambda n: [n, [n, n]]])
def test_a_datasets_group_may_be_of_any_type(kind):
    items = [{"image": X[0], "label": 0, "subject": kind(n)} for n in (5, 6, 5)]
    assert pattern(items) == [0, 1, 0]


def split_data(form, ids):
    marks = ["train", "train", "train", "test"]
    if form == "table":
        return table("label,split,patient", *map("bag,{},{}".format, marks, ids))
    if form == "split array":
        return npz(x=X, y=Y, split=marks, groups=ids)
    if form == "split keys":
        train = {"x_train": X[:3], "y_train": Y[:3], "train_groups": ids[:3]}
        return npz(**train, x_test=X[3:], y_test=Y[3:], groups_test=ids[3:])
    return [
        {"image": torch.tensor(image), "label": 0, "split": mark, "patient_id": one}
        for image, mark, one in zip(X, marks, ids, strict=True)
    ]


@pytest.mark.parametrize("form", ["table", "split array", "split keys", "dataset"])
def test_a_split_that_separates_a_group_is_warned_of_without_its_name(form, logged):
    assert pattern(split_data(form, ["Smith", "Jones", "Smith", "Lee"])) == [0, 1, 0]
    assert not warnings(logged)
    data = split_data(form, ["Smith", "Jones", "Smith", "Smith"])
    assert (pattern(data), pattern(data, "test")) == ([0, 1, 0], [0])
    assert [line.count("puts 1 group on both sides") for line in warnings(logged)] == [1, 1]
    assert "smith" not in "".join(logged).lower()


def test_without_a_group_column_the_dicom_files_give_the_patients(logged):
    for number, patient in enumerate(["Smith", "Jones", "Smith", "Jones"]):
        save_dicom(Path(f"site/scans/1.2.{number}.dcm"), X[number], PatientID=patient)
    rows = [f"1.2.{number},bag,{'train' if number < 3 else 'test'},x" for number in range(4)]
    (path := Path("site/labels.csv")).write_text("\n".join(["uid,label,split,note", *rows]))
    groups = open_own(path, SPEC).groups
    assert groups[0] == groups[2] != groups[1]
    assert "puts 1 group on both sides" in warnings(logged)[0]
    assert "Jones" not in "".join(logged)
    path.write_text(path.read_text().replace("note", "patient"))
    assert len({*open_own(path, SPEC).groups}) == 1
