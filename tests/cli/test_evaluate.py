import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as sk

from fedgant import api
from fedgant.cli.evaluate import show_evaluation
from support import REPOSITORY, models
from support.commands import fedgant
from support.datasets import pictures, write_folder
from support.results import write_results

CLASSES = ("bag", "trouser")


def test_the_json_has_scikit_learns_figures_at_its_top_level(capsys):
    write_results(classes=CLASSES)
    images = np.concatenate([pictures("bag", 30), pictures("trouser", 6)])
    labels = (np.arange(36) >= 30).astype(int)
    np.savez("site.npz", x=images, y=labels, groups=np.arange(36) // 2)
    found = json.loads(fedgant("evaluate", ".", "--data", "site.npz", "--json"))
    answers = api.predict(".", "site.npz")
    scores = [answer.probabilities["trouser"] for answer in answers]
    given = [CLASSES.index(answer.label) for answer in answers]
    assert (found["images"], found["groups"], found["classes"]) == (36, 18, list(CLASSES))
    assert found["confusion"] == sk.confusion_matrix(labels, given).tolist()
    assert found["auroc"] == pytest.approx(sk.roc_auc_score(labels, scores))
    assert found["auprc"] == pytest.approx(sk.average_precision_score(labels, scores))
    assert api.evaluate(".", "site.npz") == api.Metrics(**found)
    assert found["warnings"][0] in capsys.readouterr().out


def test_warnings_come_first_and_notes_on_the_data_stay_out_of_the_figures(capsys):
    write_results(classes=CLASSES)
    write_folder("site", bag=12, trouser=2)
    Path("site/bag/notes.txt").touch()
    show_evaluation(Path(), Path("site"), None, "cpu", as_json=False)
    out, err = capsys.readouterr()
    assert out.startswith("Warning: The model is, in practice, no better than always answering")
    assert "Note: The figures for 'trouser' (2 images) rest on few cases" in out
    assert "notes.txt" in err


def test_no_figure_leaves_out_an_image_that_cannot_be_read():
    write_results(classes=CLASSES)
    write_folder("site", bag=2, trouser=2)
    Path("site/bag/000.png").write_bytes(b"\x89PNG")
    for call in (api.evaluate, api.predict):
        with pytest.raises(api.InputError, match=r"000\.png"):
            call(".", "site")


def test_a_runs_own_model_must_be_named_or_given():
    write_results("support.models:with_batch_norm", classes=CLASSES)
    write_folder("my site", bag=2, trouser=2)
    with pytest.raises(api.InputError) as caught:
        api.evaluate(".", "my site")
    named = json.loads(fedgant(*shlex.split(str(caught.value).partition("run: ")[2])[1:], "--json"))
    data = [(image, name) for name in CLASSES for image in pictures(name, 2)]
    state = torch.get_rng_state()
    assert api.evaluate(".", data, model=models.with_batch_norm).loss == named["loss"]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_first_released_format_can_be_evaluated():
    subprocess.check_call(["tar", "-xf", REPOSITORY / "tests/system/released/format-1.tar.xz"])
    np.savez("site.npz", x=pictures("bag", 4), y=[0, 1, 0, 1])
    assert api.evaluate("finished", "site.npz").class_images[:2] == (2, 2)


def test_a_multi_label_table_is_judged_by_the_answers_that_predict_gives():
    write_results(classes=CLASSES, task="multi-label")
    files = sorted(write_folder("site", bag=4, trouser=4).rglob("*.png"))
    labels = ["bag", "bag|trouser", "", "trouser"] * 2
    rows = (f"{file},{label}" for file, label in zip(files, labels, strict=True))
    Path("site.csv").write_text("\n".join(["path,labels", *rows]))
    truth = [[name in label for name in CLASSES] for label in labels]
    given = [[name in one.labels for name in CLASSES] for one in api.predict(".", "site.csv")]
    expected = sk.multilabel_confusion_matrix(truth, given).reshape(2, 4)
    assert np.array_equal(api.evaluate(".", "site.csv").confusion, expected)
