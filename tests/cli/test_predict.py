import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from fedgant.cli.predict import show_predictions
from fedgant.common.data.own import open_own
from fedgant.common.errors import InputError
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.state_dicts import snapshot
from support import REPOSITORY
from support.datasets import pictures, write_folder

CLASSES = ("bag", "[red]\x1b[2J", "trouser")
RELEASED = REPOSITORY / "tests/system/released"


def write_results(model="cnn", shape=(1, 28, 28), **preprocessing):
    """Into the working directory."""
    images = ImageSpec(classes=CLASSES, shape=shape, **preprocessing)
    built = build_model(model, images, seed=5)
    save_file(snapshot(built), "model.safetensors")
    report = {"run_id": "a", "fedgant_version": "1", "model_sha256": "", "rounds": []}
    report |= {"clients": [], "settings": {"model": model}, "images": images.model_dump()}
    Path("report.json").write_text(json.dumps(report))
    return Classifier(built, images, torch.device("cpu"))


def predict(*images, folder=".", model=None, top=1, as_json=True):
    show_predictions(Path(folder), list(map(Path, images)), model, "cpu", top, as_json)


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
