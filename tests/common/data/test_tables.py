from pathlib import Path

import pytest
import torch

from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import write_folder

SPEC = ImageSpec(classes=("bag", "sneaker", "trouser"), shape=(1, 28, 28))
TABLE = Path("site/labels.csv")


@pytest.fixture(autouse=True)
def clean():
    write_folder("site", bag=1, trouser=1)
    Path("site/bag/000.png").rename("site/bag/a.png")
    Path("site/trouser/000.png").rename("site/trouser/b, \u00e9.png")
    return open_own(Path("site"), SPEC).load()


def loaded(text, encoding="utf-8"):
    TABLE.write_bytes(text.encode(encoding))
    return open_own(TABLE, SPEC).load()


@pytest.mark.parametrize(
    "text",
    [
        'bag/a.png,bag\n"trouser/b, é.png",trouser',
        '\ufeffpath,label\r\nbag/a.png,bag\r\n"trouser/b, é.png",trouser\r\n,\r\n\r\n',
        "Our photos\nExported;today\n\nFile;Class\nbag/a.png;bag\ntrouser/b, é.png;trouser\n",
        "Datei;Klasse\nbag/a.png;bag\ntrouser/b, é.png;trouser\n",
        "sep=;\r\nbag/a.png;0,0;\r\ntrouser/b, é.png;2,0;\r\n",
        "bag\tbag\\a.png\rTrouser \tTROUSER\\B, e\u0301.PNG\r",
        ',file,kind\n0,bag/a.png,0.0\n1,"trouser/b, é.png",2.0\n',
        'id, Class, note, image\n7, bag, "two\nlines", ./bag/a.png \n\n8, trouser,, "{}/b, é.png"',
        'mask,path,label\nm.png,bag/a.png,bag\nm.png,"trouser/b, é.png",trouser',
    ],
)
def test_every_way_of_saving_gives_the_folders_images(text, clean):
    images = loaded(text.format(Path("site/trouser").absolute()))
    assert torch.equal(images.x, clean.x)
    assert images.y.tolist() == [0, 2]


def test_classes_are_inferred_from_a_table():
    TABLE.write_text("path,label\na.png,dog\nb.png,cat")
    assert infer_classes([TABLE]) == ("cat", "dog")


def test_all_problems_are_named_with_their_lines():
    Path("site/empty.png").touch()
    rows = ["path,label", "bag/a.png,bag", "", "gone.png,hat", "bag/a.png,trouser", "x.png,"]
    with pytest.raises(InputError, match="has 6 problems") as caught:
        loaded("\n".join([*rows, "empty.png,bag"]))
    for words in (
        *("line 4: 'hat' is not a class", "line 4: there is no file gone.png"),
        *("line 5: bag/a.png has another label on line 2", "line 6: the label is missing"),
        "empty.png: it is empty",
    ):
        assert words in str(caught.value)


@pytest.mark.parametrize(
    ("text", "encoding", "expected"),
    [
        ("é.png,bag", "cp1252", 'Save it as "CSV UTF-8"'),
        ("a.png,bag", "utf-16", 'Save it as "CSV UTF-8"'),
        ("", "utf-8", "No row"),
        ("id,label\n17,bag", "utf-8", "with the file's suffix"),
        ("bag/a.png,bag,0", "utf-8", "labels of .* could be in column 2 and column 3"),
        ("file,class,category\nbag/a.png,bag,0", "utf-8", "could be in 'class' and 'category'"),
        ("path,label\nbag/b,bag\nbag/a.png,bag", "utf-8", "line 2: there is no file bag/b"),
        ("bag/a.png,3", "utf-8", "count from 1"),
    ],
)
def test_a_wrong_or_unclear_table_is_explained(text, encoding, expected):
    with pytest.raises(InputError, match=expected):
        loaded(text, encoding)


A, B = "bag/a.png", '"trouser/b, é.png"'


@pytest.mark.parametrize(
    "text",
    [
        f"filename, bag, sneaker, trouser\n{A}, 1, 0, 0\n{B}, 0, 0, 1",
        f"image,trouser,bag,age\n{A},0.0,1.0,51\n{B},1.0,,38",
        f",path,label_bag,label_trouser\n0,{A},True,False\n1,{B},False,True",
        f"path,label,left,right\n{A},bag,1,0\n{B},trouser,0,1",
        f"path,x,y,class\n{A},3,1,bag\n{B},4,2,trouser",
        f"path,bag,trouser,split\n{A},1,0,train\ngone.png,,,test\n{B},0,1,train",
        f"path,label,Split\n{A},bag,Train\n{A},hat,val\n{B},trouser,training\ngone.png,,test",
        f"path,label,Usage\n{A},bag,Training\n{B},trouser,Training\n{A},hat,PublicTest",
    ],
)
def test_one_hot_columns_and_a_split_give_the_folders_images(text, clean):
    images = loaded(text)
    assert torch.equal(images.x, clean.x)
    assert images.y.tolist() == [0, 2]
    assert infer_classes([TABLE]) == ("bag", "trouser")


@pytest.mark.parametrize(
    ("headings", "classes"),
    [("A,B,Y", ("A", "Y")), ("clutter,decoy,target", ("clutter", "target"))],
)
def test_a_one_hot_class_may_be_named_like_a_label_column(headings, classes):
    TABLE.write_text(f"file,{headings}\na.png,1,0,0\nb.png,0,1,0\nc.png,0,0,1")
    assert set(infer_classes([TABLE])) > set(classes)


@pytest.mark.parametrize("headings", ["target,male", "label,target", "label,male,smoker"])
def test_a_label_of_0_and_1_beside_other_flags_is_the_label(headings):
    rest = ",0" * (headings.count(",") - 1)
    assert loaded(f"path,{headings}\n{A},0,1{rest}\n{B},1,0{rest}").y.tolist() == [0, 1]


@pytest.mark.parametrize("held_out", ["test", "valid"])
def test_a_test_set_is_the_held_out_rows_and_what_is_left_is_named(held_out, logged):
    assert loaded(f"path,label,split,age\n{A},bag,train,5\n{B},trouser,{held_out},6").y == 0
    assert f"as marked '{held_out}': 1 image" in logged[0]
    assert "as not its paths or labels: 'age'" in logged[1]
    assert open_own(TABLE, SPEC, "test").labels.tolist() == [2]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"path,bag,trouser\n{A},1,0\n{B},1,1", "not one-hot: line 3 has a 1 in 2"),
        (f"path,A,B,Y\n{A},0,0,0\n{B},1,1,1", "not one-hot: line 2 has a 1 in 0"),
        (f"path,label,split\n{A},bag,0\n{B},trouser,train", "has '0', so it is unclear"),
        (f"path,label,split\n{A},bag,test", "marks no image as train"),
        (f"path,bag,trouser\n{A},1,0\n{B},NA,1", "line 3: 'NA' is under 'bag'"),
        (f"path,split\n{A},train", "labels of .* are missing"),
        (f"{A},bag" + "\n" * 2_000_001, "too large"),
        (f"{A},bag" + "," * 30_000, "line 1: over 20,000 columns"),
        ("a/" * 1500 + "b.png,bag", "there is no file"),
        (f"path,label,split\n{A},bag,not_train\n{B},trouser,train", "has 'not_train'"),
        ("gone.png,bag\n" * 10_002, "line 10001 and the rest were not checked"),
    ],
    ids=range(11),
)
def test_unclear_classes_or_splits_and_oversized_tables_are_refused(text, expected):
    with pytest.raises(InputError, match=expected):
        loaded(text)
