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
    with pytest.raises(InputError, match="has 5 problems") as caught:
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
