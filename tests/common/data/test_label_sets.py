import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset

from fedgant.common.data.own import infer_classes, open_own
from fedgant.common.errors import InputError
from fedgant.common.plan import ImageSpec
from support.datasets import pictures, write_folder

CLASSES = ("Edema", "Mass", "Pleural Effusion")
SINGLE = ImageSpec(classes=CLASSES, shape=(1, 28, 28))
SPEC = SINGLE.model_copy(update={"task": "multi-label"})
Y = [[1, 1, 0], [0, 0, 0], [0, 1, 1]]
X = pictures("bag", 3)
A, B, C = (f"bag/00{number}.png" for number in range(3))
P = "Pleural Effusion"


def table(text):
    write_folder("site", bag=3)
    (path := Path("site/labels.csv")).write_text(text)
    return path


def npz(y, **more):
    np.savez("site.npz", x=X, y=y, **more)
    return Path("site.npz")


class Named(list):
    def __init__(self, labels, images=X, **attributes):
        super().__init__(zip(images, labels, strict=True))
        vars(self).update(attributes)


def folders():
    write_folder("all", bag=3)
    for name, files in {"Edema": [A], "Mass": [A, C], P: [C], "No Finding": [B]}.items():
        Path("site", name).mkdir(parents=True)
        for file in files:
            shutil.copy(Path("all", file), Path("site", name))
    return Path("site")


TABLES = {
    "wide": f"path,Edema,Mass,{P}\n{A},1,1,0\n{B},0,0,0\n{C},0,1,1",
    "wide as saved": f"{P};file;mass;Edema;age\n;{A};TRUE;1,0;51\nFALSE;{B};;;7\nyes;{C};1.0;0;38",
    "dummies": f",path,label_Edema,label_Mass,label_{P}\n0,{A},1,1,0\n1,{B},0,0,0\n2,{C},0,1,1",
    "CheXpert": f"Path,Sex,Age,No Finding,Edema,Mass,{P}\n"
    f"site/{A},Male,5,,1.0,1.0,-1.0\nsite/{B},Male,6,1.0,,0.0,\nsite/{C},Female,7,,,1.0,1.0",
    "long": f"path,label\n{A},Edema\n{B},\n{C},Mass\n{A},Mass\n{C},{P}\n{C},{P}",
    "long with answers": f"path,label,value\n{A},Edema,1\n{A},Mass,1\n{B},Mass,0\n{C},Mass,1\n"
    f"{C},{P},1",
    "bars": f"{A},Edema|Mass\n{B},\n{C}, {P} | Mass|",
    "NIH": "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Gender,Portable,"
    "OriginalImagePixelSpacing[x,y],\n"
    f"000.png,Edema|Mass,0,1,M,1,0.143,0.143,\n001.png,No Finding,1,1,M,0,0.168,0.168,\n"
    f"002.png,Mass|{P},0,2,F,0,0.143,0.143,",
    "bars under any heading": f"path,Befund,Ort\n{A},Edema|Mass,x\n{B},,y\n{C},Mass|{P},x",
    "commas": f'path,labels\n{A},"Edema, Mass"\n{B},NA\n{C},"Mass,{P}"',
    "lists": f"path,labels\n{A},\"['Edema', 'Mass']\"\n{B},[]\n{C},['Mass' '{P}']",
}
REVERSED = CLASSES[::-1]
HUGGING_FACE = {"labels": SimpleNamespace(feature=SimpleNamespace(names=list(REVERSED)))}
NAMED = {
    **{name: lambda text=text: table(text) for name, text in TABLES.items()},
    "array with names": lambda: npz(np.fliplr(Y), classes=REVERSED),
    "array of cells": lambda: npz(["Edema|Mass", "", f"Mass|{P}"]),
    "vectors with names": lambda: Named(torch.tensor(Y).flip(1).float(), classes=REVERSED),
    "lists of indices": lambda: Named([[1, 2], [], [0, 1]], features=HUGGING_FACE),
    "lists of names": lambda: Named([["Edema", "Mass"], [], {"Mass", P}]),
    "joined Datasets": lambda: ConcatDataset(
        [
            Named([[1, 1], [0, 0]], X[:2], classes=["Mass", "Edema"]),
            Named([[1, 1, 0]], X[2:], classes=REVERSED),
        ]
    ),
    "folders": folders,
}
COUNTED = {
    "array": lambda: npz(np.array(Y, np.uint8)),
    "booleans": lambda: npz(np.array(Y, bool)),
    "signs": lambda: npz(np.array(Y) * 2 - 1),
    "vectors": lambda: Named(np.array(Y)),
    "indices": lambda: Named([[0, 1], [], torch.tensor([1, 2])]),
    "indices in cells": lambda: table(f"path,Target\n{A},1 0\n{B},\n{C},1 2"),
}


@pytest.mark.parametrize("form", NAMED | COUNTED)
def test_every_form_gives_the_same_labels_and_classes(form):
    data = (NAMED | COUNTED)[form]()
    images = open_own(data, SPEC).load()
    assert images.y.dtype == torch.int64
    found = {x.numpy().tobytes(): y for x, y in zip(images.x, images.y.tolist(), strict=True)}
    assert (len(images), [found[x.tobytes()] for x in X]) == (3, Y)
    inferred = [name.title() for name in infer_classes([data], "multi-label")]
    assert sorted(inferred) == list(CLASSES if form in NAMED else "012")


@pytest.mark.parametrize(
    "form", ["wide", "CheXpert", "long", "bars", "NIH", "array", "array of cells", "vectors"]
)
def test_a_single_label_run_says_to_set_the_task(form, logged):
    data = (NAMED | COUNTED)[form]()
    with pytest.raises(InputError, match=r"set data\.task: multi-label"):
        open_own(data, SINGLE)
    if form in ("bars", "NIH", "array of cells"):
        assert "Edema|Mass" in infer_classes([data])
        assert "set data.task: multi-label" in logged[-1]
    elif form != "long":
        with pytest.raises(InputError, match=r"set data\.task: multi-label"):
            infer_classes([data])


@pytest.mark.parametrize(
    "make",
    [
        lambda: table(f"{A},Mass\n{B},Edema\n{C},{P}"),
        lambda: table(f"path,Mass\n{A},Mass\n{B},Edema\n{C},{P}"),
        lambda: npz([1, 0, 2]),
        lambda: npz([[1], [0], [2]]),
        lambda: Named([1, 0, 2]),
    ],
)
def test_single_label_data_serves_a_multi_label_run(make):
    assert open_own(make(), SPEC).labels.tolist() == [[0, 1, 0], [1, 0, 0], [0, 0, 1]]


@pytest.mark.parametrize(
    "make", [lambda: table(f"path,label\n{A},\n{B},"), lambda: Named([[]] * 3)]
)
def test_a_site_may_have_no_finding_at_all(make):
    labels = open_own(make(), SPEC).labels
    assert (labels.shape[1], labels.sum()) == (3, 0)


def test_no_finding_is_a_class_if_the_run_lists_it():
    spec = SPEC.model_copy(update={"classes": (*CLASSES, "No Finding")})
    assert open_own(table(TABLES["NIH"]), spec).labels[:, 3].tolist() == [0, 1, 0]


def test_a_long_table_keeps_each_images_group_and_split():
    rows = [f"{A},Edema,7,train", f"{A},Mass,7,train", f"{B},,8,test", f"{C},Mass,9,train"]
    source = open_own(table("\n".join(["path,label,patient,split", *rows])), SPEC)
    assert source.labels.tolist() == [[1, 1, 0], [0, 1, 0]]
    assert len({*source.groups}) == len(source.groups) == len(source.files) == 2


def test_uncertain_labels_and_missing_or_spare_columns_are_said(logged):
    source = open_own(table(f"path,Mass,Edema,Hernia\n{A},1,,1\n{B},-1,,0"), SPEC)
    assert source.labels.tolist() == [[0, 1, 0], [0, 0, 0]]
    for words in ("Left out of site/labels.csv", "1 label of -1", f"no column for '{P}', so"):
        assert words in "".join(logged)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: table(f"path,Edema,Mass\n{A},1,0\n{B},2,1"), "line 3: '2' is under 'Edema'"),
        (lambda: table(f"{A},Edema|Mas"), "not classes of this run: 'Mas'"),
        (lambda: npz(np.array(Y) * 0.7), "image 0 has 0.7"),
        (lambda: npz(np.where(Y, np.nan, 0)), "image 0 has nan"),
        (lambda: npz(np.zeros((3, 14))), "have 14 columns, but this run has 3"),
        (lambda: Named([[0, 2, 0]] * 3), r"Image 0 of .* has the labels \[0, 2, 0\]"),
        (lambda: Named([[3], [], []]), "has the label 3"),
        (lambda: Named([None] * 3), "its label is None"),
    ],
)
def test_unclear_labels_are_refused(make, expected):
    with pytest.raises(InputError, match=expected):
        open_own(make(), SPEC)


def test_too_many_labels_are_refused_before_they_take_the_memory():
    np.savez("site.npz", x=np.zeros((14_000, 4, 4), np.uint8), y=np.zeros(14_000))
    spec = SPEC.model_copy(update={"classes": tuple(map(str, range(10_000)))})
    with pytest.raises(InputError, match="14,000 images with 10,000 classes"):
        open_own(Path("site.npz"), spec)
