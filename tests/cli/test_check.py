import html
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from fedgant.cli.check.command import CheckOptions, run_check
from fedgant.common.documents.report import read_report
from fedgant.common.errors import InputError
from support.clients import take_part
from support.datasets import write_folder
from support.wire import coordinator

CONFIG = """
data: {classes: [bag, sneaker, trouser], shape: [1, 28, 28]}
"""


@pytest.fixture
def check(capsys):
    write_folder("site", bag=20, trouser=12)

    def run(*assignments, config=CONFIG, sites=("site",), model=None, name=None, save=None):
        path = Path("run.yaml")
        path.write_text(config)
        paths = list(map(Path, sites))
        run_check(CheckOptions(path, assignments, paths, model, "cpu", name, save and Path(save)))
        return capsys.readouterr().out

    return run


def test_it_shows_the_data_the_pace_and_what_would_leave(check):
    Path("site/bag/notes.txt").touch()
    output = check()
    assert output.count("bag/notes.txt") == 1
    assert "site: 32 images, all readable\n       20  bag\n       12  trouser\n" in output
    assert "no images of sneaker" in output
    assert re.search(r"Training works on cpu\. An epoch of 1 step takes", output)
    assert "  - 4 of this client's images, with labels" in output
    assert "--share-samples" in output
    assert {path.name for path in Path().iterdir()} == {"run.yaml", "site", "fedgant-privacy.html"}


@pytest.mark.parametrize(
    ("changes", "length", "is_warned"),
    [
        (["federation.rounds=8"], "16 epochs", True),
        (["federation.rounds=8", "scoring.method=retraining"], "16 epochs", False),
        (["federation.rounds=100"], "up to 200 epochs", False),
        (["federation.rounds=1000"], "up to 1,280 epochs", False),
        (["audition.epochs=32"], "32 epochs", False),
    ],
)
def test_it_gives_the_auditions_length_and_warns_of_too_few_steps(
    check, changes, length, is_warned
):
    output = check("federation.clients=2", *changes)
    assert f"The audition of {length} takes" in output
    assert ("on 28 images has too few steps" in output) == is_warned
    assert ("set audition.epochs to at least 32." in output) == is_warned


def test_it_names_what_a_site_needs_in_order_to_join(check):
    output = check("scoring.method=retraining", "scoring.folds=1", "scoring.evidence=any")
    assert "join with --share-models" in output
    assert "cannot join without --validation" in output
    assert "  - 4 of this client's images, with labels" in output
    assert "With --max-epsilon 0 it sends none of those" in output


def test_the_images_that_it_names_and_saves_are_those_that_a_client_sends(check):
    named = re.findall(r"^  (site/\S+)$", check(name="north", save="seen"), re.MULTILINE)
    changes = {"federation.clients": 1, "federation.rounds": 1, "scoring.evidence": "samples"}
    with coordinator(changes | {"audition.epochs": 1, "scoring.gant.steps": 1}) as served:
        take_part(served.address, data=Path("site"), name="north", share_samples=True)
    evidence = served.folder.store.load().clients["north"].evidence
    sent = load_file(served.folder.blobs.path(evidence))["x"][:, 0].numpy()
    assert np.array_equal([Image.open(file) for file in sorted(Path("seen").iterdir())], sent)
    assert {Image.open(file).tobytes() for file in named} == {x.tobytes() for x in sent}
    with pytest.raises(InputError, match="seen is in use"):
        check(save="seen")


def test_a_diffs_size_leaves_out_frozen_layers(check):
    # 1,576,003 floats, of which the head has 6,003, and a header.
    big = "support.models:larger_than_a_message"
    assert "come to 6.3 MB" in check(model=big)
    assert "come to 24.2 kB" in check("training.freeze=[backbone]", model=big)


def test_a_first_step_that_would_wreck_the_model_gets_a_warning(check):
    assert "likely to diverge" not in check(model="support.models:linear")
    assert "likely to diverge" in check("training.lr=100", model="support.models:linear")


def test_a_private_run_sends_no_image(check):
    output = check("scoring.evidence=private", "scoring.epsilon=9", save="seen")
    assert "No image is sent" in output
    assert "--max-epsilon 9" in output
    assert not Path("seen").exists()


@pytest.mark.parametrize("test", ["held-out", "os:abort"])
def test_a_site_goes_on_without_the_coordinators_files(check, test):
    config = CONFIG.replace("]}", f"], train: all, test: '{test}'}}") + "weights: start.pt\n"
    output = check("scoring.cross_check=true", config=config)
    assert "There is no file or run folder" in output
    assert "Not checked: data.test, data.train and weights." in output
    with pytest.raises(InputError, match=r"typo\.pt"):
        check("weights=typo.pt", config=config)


def test_without_data_it_tries_a_shard_or_says_that_it_tried_none(check):
    output = check("data.train=site", "federation.clients=2", sites=(), name="shard-2")
    assert "shard-2: 16 images" in output
    assert "No data was tried" in check(sites=())
    with pytest.raises(InputError, match="unknown tensor 'cache'"):
        check(sites=(), model="support.ecosystem:with_a_late_buffer")


@pytest.mark.parametrize(
    ("assignments", "model", "expected"),
    [
        (["federation.round=3"], None, "federation.round"),
        (["data.classes=[bag, hat]"], None, "not classes of this run: 'trouser'"),
        ([], "support.models:five_outputs", "gives 5 outputs"),
        ([], "support.models:needs_free_memory", "Training failed .RuntimeError: no kernel"),
        ([], "support.ecosystem:with_a_growing_buffer", "state dict: seen is 3, not 2"),
        ([], "support.ecosystem:with_a_late_buffer", "unknown tensor 'cache'"),
        ([], "support.ecosystem:with_an_overflowing_buffer", "infinity in scale"),
        ([], "support.ecosystem:needs_two_images", "Classifying a single image failed"),
        ([], "support.models:fails_on_generated_images", "gradient with respect to an image"),
        (["training.lr=1e30", "training.batch_size=4"], None, "Lower training.lr"),
    ],
)
def test_what_would_stop_a_run_stops_the_check(check, assignments, model, expected):
    Path("gpu-is-full").write_text("no kernel")
    with pytest.raises(InputError, match=expected):
        check(*assignments, model=model)


def test_dark_images_do_not_pass_quietly_and_the_window_reaches_clients(check):
    for file in Path("site").glob("*/*"):
        Image.fromarray(np.asarray(Image.open(file)).astype(np.uint16) * 16).save(file)
    output = check()
    assert "such as [0, 4095] for 12-bit images" in output
    assert "has ended with 1 warning" in output
    assert "The check has passed" in check("data.window=[0, 4095]")
    changes = {"federation.clients": 1, "federation.rounds": 1, "data.window": [0, 40_000]}
    with coordinator(changes) as served:
        said = take_part(served.address, data=Path("site"), name="north")
    assert "at most 27 of 256 grey levels" in said
    assert read_report(served.folder.path).images.window == (0, 40_000)


def test_it_says_whether_a_frozen_backbone_runs_once(check):
    model = "model=support.models:with_batch_norm"
    once = check(model, "training.freeze=backbone", "data.augment=[flip]")
    assert "The frozen layers run once, on 2 fixed views of each image" in once
    assert "because training reaches back to 0," in check(model, "training.freeze=['1']")


@pytest.mark.parametrize(
    ("assignments", "said", "unsaid"),
    [
        ([], ["Yes, up to 4", "It reads them as they are", "--share-samples --max-samples 4"], "ε"),
        (
            ["privacy={epsilon: 3, secure_aggregation: true}", "scoring.evidence=private"],
            ["ε = 3", "Noisy and masked", "--require-epsilon 3 --peers FILE", "in 1 private run"],
            "--share-",
        ),
    ],
)
def test_the_page_for_a_privacy_officer_has_all_that_the_list_has(check, assignments, said, unsaid):
    output = " ".join(check(*assignments, name="<i>&north").split())
    page = Path("fedgant-privacy.html").read_text()
    rows = [html.unescape(row) for row in re.findall(r"<tr>\s*<td>.(.*?)</td>", page)]
    assert len(rows) == output.count(" - ")
    assert [row for row in rows if row not in output] == []
    assert [words for words in [*said, "&lt;i&gt;&amp;north"] if words not in page] == []
    assert unsaid not in page
