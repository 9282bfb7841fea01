from pathlib import Path

import pytest

from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.data.tables import files_listed
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder
from support.dicoms import save_dicom

SPEC = ImageSpec(classes=("0", "1"), shape=(1, 28, 28))


def site(text, files, name="train.csv"):
    picture = (write_folder("source", bag=1) / "bag/000.png").read_bytes()
    for file in files.split():
        Path("site", file).parent.mkdir(parents=True, exist_ok=True)
        Path("site", file).write_bytes(picture)
    (table := Path("site", name)).write_text(text)
    return table


def found(table, split="train"):
    return " ".join(str(file.relative_to("site")) for file in open_own(table, SPEC, split).files)


@pytest.mark.parametrize(
    ("text", "files", "others"),
    [
        ("id_code,diagnosis\n0a1b,1\n12e4,0", "train_images/0a1b.png train_images/12e4.png", ""),
        ("id;label\nb;1\na;0", "b.JPG a.png", "a.json .hidden/a.png __MACOSX/a.png a.cr2"),
        ("b,1\na,0", "images/b.png images/a.png", "masks/a.png masks/b.png"),
        ("path,label\nb.png,1\na.png,0", "part_1/images/b.png part_2/images/a.png", ""),
        ("path,label\nx/a,1\ny\\A,0", "images/x/a.png images/y/a.png", ""),
        (
            "uid,label\n1.2.840.10,1\n1.2.840.1,0",
            "x/1.2.840.10.png x/1.2.840.1.png",
            "x/1.2.840.png",
        ),
        ("image_name,source,label\nb.png,7.IMA,1\na.png,8.IMA,0", "b.png a.png", ""),
        ("id,label\n7,1\n8.0,0", "x/007.png x/008.png", ""),
        ("id,label\n7,1\n007,0", "x/7.png x/007.png", ""),
        (
            ",id,has_cactus\n0,3,1\n1,2,0",
            "train/3.png train/2.png",
            "train/0.png train/1.png test/2.png",
        ),
        ("patient_id,image_id,cancer\n1,2,1\n2,1,0", "x/1/2.png x/2/1.png", ""),
        (
            "image_name,patient_id,sex,diagnosis,target\nISIC_1,IP_1,m,nevus,1\nISIC_2,IP_1,m,x,0",
            "jpeg/train/ISIC_1.jpg jpeg/train/ISIC_2.jpg",
            "",
        ),
    ],
)
def test_ids_and_bare_names_find_their_files(text, files, others):
    table = site(text, f"{files} {others}")
    assert found(table) == files
    assert open_own(table, SPEC).labels.tolist() == [1, 0]
    assert infer_classes([table]) == ("0", "1")
    assert files_listed(table, []) == [Path("site", file) for file in files.split()]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_table_may_list_dicom_files_with_no_suffix_outside_its_folder(is_absolute):
    files = [Path(f"export/PAT{number}/IM000001").absolute() for number in range(2)]
    for file, image in zip(files, pictures("bag", 2), strict=True):
        save_dicom(file, image)
    cells = files if is_absolute else [f"..\\export\\PAT{n}\\IM000001" for n in range(2)]
    Path("site").mkdir()
    table = site("path;label\n{};1\n{};0".format(*cells), "")
    assert [file.resolve() for file in open_own(table, SPEC).files] == files


def test_a_table_of_ids_alone_lists_files_to_predict_for():
    table = site(
        "id_code\n1\n2", "train_images/1.png test_images/1.png test_images/2.png", "test.csv"
    )
    assert [file.parent.name for file in files_listed(table, [])] == ["test_images"] * 2


def test_a_rows_split_chooses_between_folders_with_the_same_ids():
    table = site("id,label,split\n1,0,train\n1,1,test", "train/1.png test/1.png", "labels.csv")
    assert (found(table), found(table, "test")) == ("train/1.png", "test/1.png")


def test_the_note_on_where_the_images_are_names_no_patients_folder(logged):
    found(site("id,label\na,1\nb,0", "scans/smith/a.png scans/jones/b.png"))
    assert logged == ["The images of site/train.csv are found in 2 folders below site/scans."]


def test_a_folder_that_links_back_up_is_searched_once():
    table = site("id,label\na,1", "x/a.png")
    Path("site/x/up").symlink_to("..")
    assert found(table) == "x/a.png"


@pytest.mark.parametrize(
    ("text", "files", "expected"),
    [
        (
            "id,label\na,1",
            "x/a.png x/a.jpg",
            "line 2: a could be any of site/x/a.jpg and site/x/a.png",
        ),
        ("id,label\na,1", "x/a.png y/a.png", "could be any of site/x/a.png and site/y/a.png"),
        ("id,label\n1,1\n2,0", "train/1.png test/1.png test/2.png", "line 3: there is no file 2"),
        ("a.png,1\nb.png,0", "a.png old/b.png", "line 2: there is no file b.png"),
        ("a1,1\nb2,0", "x/b2.png", "line 1: there is no file a1"),
        ("left,right,label\na,b,1", "x/a.png x/b.png", "could be in 'left' and 'right'"),
        ("id,label\na,1", "x/b.png", "or the id of an image in its folder"),
    ],
)
def test_an_id_with_no_file_or_two_is_refused(text, files, expected):
    with pytest.raises(InputError, match=expected):
        found(site(text, files))


def test_a_patients_id_that_names_the_image_is_the_group_and_is_never_shown():
    table = site(
        "patientId,x,y,Target\nsmith,1,2,1\nsmith,3,4,1\njones,,,0", "x/smith.png x/jones.png"
    )
    first, again, other = open_own(table, SPEC).groups
    assert first == again != other
    Path("site/x/jones.png").rename("site/x/smith.jpg")
    with pytest.raises(InputError, match="line 4: there is no file with its 'patientId'") as caught:
        found(table)
    assert not {"smith", "jones"} & {*str(caught.value).replace("/", " ").replace(".", " ").split()}
