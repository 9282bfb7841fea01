import csv
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from pyarrow import parquet
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

from fedgant import api
from fedgant.cli.predict import PredictOptions, show_predictions
from fedgant.common.data.own import open_own
from fedgant.common.errors import InputError
from fedgant.common.tensors.state_dicts import snapshot
from support import REPOSITORY
from support.commands import fedgant
from support.datasets import pictures, write_folder
from support.results import CLASSES, add_to_report, write_results

RELEASED = REPOSITORY / "tests/system/released"


def predict(*images, folder=".", model=None, top=1, as_json=True, table=None, **choice):
    options = PredictOptions(Path(folder), list(map(Path, images)), model, "cpu", **choice)
    show_predictions(options, top, as_json, table and Path(table))


def test_images_get_the_logits_that_training_would_give(capsys):
    classifier = write_results(shape=(3, 20, 24), mean=(0.1, 0.2, 0.3), std=(0.5,))
    site = write_folder("site", bag=2, trouser=1)
    predict(site, top=9)
    answers = json.loads(capsys.readouterr().out)["predictions"]
    logits = classifier.predict(open_own(site, classifier.images).load().x)
    torch.testing.assert_close(torch.tensor([answer["logits"] for answer in answers]), logits)
    last, chances = answers[-1], logits[-1].softmax(0)
    assert (last["image"], last["label"]) == ("site/trouser/000.png", CLASSES[chances.argmax()])
    assert [entry["probability"] for entry in last["top"]] == pytest.approx(
        sorted(chances.tolist(), reverse=True)
    )


@pytest.mark.parametrize(
    ("snippet", "model", "shape"),
    [(0, "cnn", (3, 33, 100)), (0, "cnn", (1, 28, 28)), (1, "resnet18", (1, 28, 28))],
)
def test_the_manuals_plain_torch_code_gets_the_same_logits(snippet, model, shape, capsys):
    window = (-500, 40_000) if shape[0] == 3 else None
    write_results(model, shape, window=window, mean=(0.4, 0.5, 0.6)[: shape[0]], std=(0.01,))
    pixels, exif = pictures("bag", 4).transpose(1, 2, 0)[:20], Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).convert("CMYK").save("photo.jpg", exif=exif)
    Image.fromarray(pixels).save("clear.png")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save("deep.png")
    predict("photo.jpg", "clear.png", "deep.png")
    answers = json.loads(capsys.readouterr().out)["predictions"]
    page, made = (REPOSITORY / "docs/using-the-model.md").read_text(), {}
    snippets = re.findall(r"```python(.*?)```", page, re.DOTALL)
    exec(snippets[snippet] + snippets[-1], made)
    assert capsys.readouterr().out == f"{answers[0]['label']}\n"
    theirs = made["model"](torch.stack([made["prepare"](answer["image"]) for answer in answers]))
    ours = torch.tensor([answer["logits"] for answer in answers])
    torch.testing.assert_close(theirs, ours, atol=1e-4, rtol=1e-4)


def test_a_broken_image_loses_no_other_answer_and_names_stay_text(capsys):
    write_results()
    write_folder("site", bag=2)
    Path("site/bag/000.png").write_bytes(b"\x89PNG")
    Path("site/bag/001.png").rename("site/bag/[bold]\n\x1b.png")
    with pytest.raises(InputError, match=r"(?s)no image or folder gone\.png.*000\.png"):
        predict("gone.png", "site", top=3, as_json=False)
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith("site/bag/[bold]\ufffd\ufffd.png: ")
    assert "[red]\ufffd[2J" in line


def test_a_folder_does_not_choose_what_is_imported(capsys):
    write_results("support.models:with_batch_norm")
    write_folder("my site", bag=1)
    with pytest.raises(InputError) as caught:
        predict("my site")
    *words, model = shlex.split(str(caught.value).partition("run: ")[2])
    assert words == ["fedgant", "predict", ".", "my site", "--model"]
    predict("my site", model=model)
    assert json.loads(capsys.readouterr().out)["predictions"]
    report = Path("report.json")
    report.write_text(report.read_text().replace(model, "this:s"))
    with pytest.raises(InputError, match="--model this:s"):
        predict("my site")
    assert "this" not in sys.modules


def test_a_wrong_folder_is_explained():
    with pytest.raises(InputError, match="Give first the folder of a finished run"):
        predict("a.png")
    write_results(std=(0.0,))
    with pytest.raises(InputError, match="is damaged"):
        predict("a.png")
    write_results()
    Path("model.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="does not fit"):
        predict("a.png")


def test_the_command_works_on_the_first_released_format(launch):
    subprocess.check_call(["tar", "-xf", RELEASED / "format-1.tar.xz"])
    write_folder("site", bag=2)
    command = launch("predict", "finished", "site", "--top", "2")
    assert re.search(r"site/bag/001.png: \S+ [\d.]+%, \S+ [\d.]+%", command.finish())


def test_a_table_and_an_npz_get_the_answers_of_their_images(capsys):
    write_results()
    write_folder("site", bag=2)
    Path("paths.csv").write_text("image\nsite/bag/000.png\nsite/bag/001.png")
    Path("labelled.csv").write_text("site/bag/000.png;bag\nsite/bag/001.png;hat")
    np.savez("site.npz", pictures("bag", 2))
    predict("site", "paths.csv", "labelled.csv", "site.npz")
    answers = json.loads(capsys.readouterr().out)["predictions"]
    logits = torch.tensor([answer["logits"] for answer in answers])
    torch.testing.assert_close(logits, logits[:2].repeat(4, 1))
    assert answers[-1]["image"] == "site.npz:arr_0[1]"


def test_the_runs_window_is_applied_and_notes_stay_out_of_the_answers(capsys):
    grey = pictures("bag", 1)[0]
    Image.fromarray(grey).save("plain.png")
    Image.fromarray(grey.astype(np.uint16) * 16).save("deep.png")
    write_results()
    predict("deep.png")
    out, err = capsys.readouterr()
    assert json.loads(out)
    assert "comes out dark" in err
    write_results(window=(0, 4080))
    predict("plain.png", "deep.png")
    plain, deep = json.loads(capsys.readouterr().out)["predictions"]
    assert deep["logits"] == pytest.approx(plain["logits"], abs=1e-6)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines(keepends=True)))


def test_the_csv_file_has_the_answers_and_no_formula(capsys):
    write_results(classes=("=a", "+b", "-c"))
    write_folder("@site", bag=2)
    Path("@site/bag/001.png").rename('@site/bag/a,"b\n.png')
    with pytest.raises(InputError, match=r"gone\.png"):
        predict("@site", "gone.png", table="answers.csv")
    answers, rows = json.loads(capsys.readouterr().out)["predictions"], rows_of("answers.csv")
    assert list(rows[0])[2:] == ["probability", *(f"probability_{c}" for c in ("=a", "+b", "-c"))]
    for answer, row in zip(answers, rows, strict=True):
        image, label, *chances = row.values()
        assert (image, label) == (f"'{answer['image']}", f"'{answer['label']}")
        assert list(map(float, chances)) == [answer["probability"], *answer["probabilities"]]
    printed = fedgant("predict", ".", "--data=@site", "--csv", "-")
    assert printed.splitlines() == Path("answers.csv").read_text().splitlines()


@pytest.mark.parametrize(
    ("given", "table", "problem"),
    [
        ("paths.csv", "site/../paths.csv", "would be lost"),
        ("site", "site/bag/000.png", "takes the file to write"),
        ("site", "gone/a.csv", "no folder gone"),
        ("gone", "paths.csv", "no image or folder gone"),
    ],
)
def test_the_csv_file_costs_no_other_file(given, table, problem):
    write_results()
    write_folder("site", bag=1)
    Path("paths.csv").write_text("image\nsite/bag/000.png")
    before = {file: file.read_bytes() for file in Path().rglob("*.*")}
    with pytest.raises(InputError, match=problem):
        predict(given, table=table, as_json=False)
    assert {file: file.read_bytes() for file in Path().rglob("*.*")} == before


def test_the_reports_thresholds_give_the_sensitivity_that_they_state(capsys):
    write_results(classes=("bag", "trouser"))
    write_folder("site", bag=30, trouser=21)
    metrics = api.evaluate(".", "site")
    add_to_report(evaluation={"metric": "f1", "round": 1, "pooled": metrics.model_dump()})
    for one, asked in zip(metrics.thresholds, (0.5, 0.9, 95, 0.96), strict=True):
        for choice in ({"sensitivity": asked}, {"threshold": one.threshold}):
            answers = api.predict(".", ["site/bag", "site/trouser"], **choice)
            found = [answer.label == "trouser" for answer in answers]
            assert one.wanted <= np.mean(found[30:]) == one.sensitivity
            assert 1 - np.mean(found[:30]) == pytest.approx(one.specificity)
    assert "the report's threshold for 99%" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"It has them for 0\.8, 0\.9, 0\.95 and 0\.99"):
        predict("site", sensitivity=1)


@pytest.mark.parametrize(
    ("classes", "choice", "problem"),
    [
        ("ab", {"threshold": 20}, "from 0 to 1"),
        ("ab", {"threshold": float("nan")}, "from 0 to 1"),
        ("ab", {"threshold": 0.2, "sensitivity": 0.9}, "not both"),
        ("ab", {"sensitivity": 0.9}, "fedgant evaluate"),
        ("abc", {"threshold": 0.2}, "needs two classes"),
        ("abc", {"sensitivity": 0.9}, "needs a run with two classes"),
    ],
)
def test_a_threshold_that_cannot_be_used(classes, choice, problem):
    write_results(classes=tuple(classes))
    with pytest.raises(InputError, match=problem):
        predict("site", **choice)


def test_multi_label_answers(capsys):
    classifier = write_results(classes=tuple("abc"), task="multi-label")
    weights = snapshot(classifier.model)
    *_, head, bias = weights
    save_file(
        weights | {head: weights[head] * 0, bias: torch.tensor([1.0, -1, 2])}, "model.safetensors"
    )
    write_folder("site", bag=1)
    for choice, line in [
        ({}, "c 88.1%, a 73.1%"),
        ({"top": 3}, "c 88.1%, a 73.1% (not b 26.9%)"),
        ({"threshold": 0.25}, "c 88.1%, a 73.1%, b 26.9%"),
        ({"threshold": 0.9}, "no class (not c 88.1%)"),
    ]:
        predict("site", as_json=False, **choice)
        assert capsys.readouterr().out == f"site/bag/000.png: {line}\n"
    predict("site", table="answers.csv")
    assert json.loads(capsys.readouterr().out)["predictions"][0]["labels"] == ["c", "a"]
    assert rows_of("answers.csv")[0]["label"] == "c|a"


def test_a_dataset_needs_no_labels(capsys):
    write_results()
    images = pictures("bag", 70)
    np.savez("site.npz", images)
    expected = [answer.logits for answer in api.predict(".", "site.npz")]
    for items in (
        list(images),
        TensorDataset(torch.tensor(images)),
        [(Image.fromarray(image), "no class of this run") for image in images],
        [{"image": image, "label": -1, "split": "test"} for image in images],
    ):
        assert [answer.logits for answer in api.predict(".", items)] == expected
    Path("unlabelled_site.py").write_text(
        "import numpy\nmake = lambda: numpy.load('site.npz')['arr_0']"
    )
    last = json.loads(fedgant("predict", ".", "unlabelled_site:make", "--json"))["predictions"][-1]
    assert last["image"] == "unlabelled_site:make[69]"
    assert last["logits"] == pytest.approx(expected[-1], abs=1e-6)


def test_parquet_files_need_no_labels():
    write_results()
    files = sorted(write_folder("site", bag=3).rglob("*.png"))
    images = [{"bytes": file.read_bytes(), "path": None} for file in files]
    Path("hub/data").mkdir(parents=True)
    parquet.write_table(pyarrow.table({"image": images}), "hub/data/test-00000-of-00001.parquet")
    labelled = pyarrow.table({"image": images[:1], "label": [-1]})
    parquet.write_table(labelled, "hub/data/train-00000-of-00001.parquet")
    answers = api.predict(".", ["site", "hub", "hub/data/train-00000-of-00001.parquet"])
    logits = torch.tensor([answer.logits for answer in answers])
    torch.testing.assert_close(logits, logits[:3].repeat(3, 1)[:7])
    assert len({answer.image for answer in answers}) == 7
