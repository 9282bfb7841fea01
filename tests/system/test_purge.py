"""`fedgant purge` on a real run: what is gone, and what still works."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fedgant.cli.purge import purge_folder
from fedgant.cli.report import present_folder
from fedgant.cli.score import score_again
from fedgant.cli.status import show_status
from fedgant.cli.verify import export_folder, verify_folder
from fedgant.common.errors import FedgantError, InputError
from fedgant.server.storage.folders import RunFolder
from support.clinics import CLINIC, write_clinic
from support.commands import fedgant, flags
from support.wire import coordinator

MODEL, RUN = "support.models:linear", Path("run")
RECEIPTS = [RUN / "clients/1", RUN / "clients/2"]
SETTINGS = CLINIC | {
    "model": MODEL,
    "federation.rounds": 2,
    "evaluation.holdout": 0.25,
    "audition.epochs": 2,
    "scoring.gant.steps": 2,
}
SITES = ["--data=north.npz", "--data=south.npz"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run that was scored twice, with what kills of an upload and of a third scoring leave."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("purge")):
        write_clinic("north.npz")
        write_clinic("south.npz", skip=72)
        fedgant("run", f"--out={RUN}", "--device=cpu", *SITES, *flags(SETTINGS))
        score_again(RUN, [], None, "cpu")
        run = RunFolder(RUN)
        batch = run.blobs.path(run.store.load().clients["north"].evidence)
        shutil.copy(batch, batch.with_name("cut.partial"))
        shutil.copy(batch, batch.with_stem("of-a-later-kind"))
        shutil.copy(batch, RUN / "clients/1/summary-0.safetensors")
        (RUN / "clients/1/privacy-run-1").mkdir()
        for left in ("privacy-run-1/answer-summary", "masking-0"):
            shutil.copy(batch, RUN / "clients/1" / left)
        shutil.copy(run.page, RUN / "report.html.partial")
        shutil.copytree(RUN / "rescored/1", RUN / "rescored/cut.partial")
    return folder


@pytest.fixture
def secrets(original):
    """Copies the run here. Gives each shared image, and the generated ones in both their forms."""
    shutil.copytree(original, ".", dirs_exist_ok=True)
    run = RunFolder(RUN)
    files = [run.blobs.path(client.evidence) for client in run.store.load().clients.values()]
    shared = [image for file in files for image in load_file(file)["x"]]
    images = [image.numpy().tobytes() for image in (*shared, *load_file(run.test_set)["x"][::20])]
    strips = re.findall(rb"base64,([\w+/=]+)", run.page.read_bytes())
    assert shared
    assert strips
    return [*images, *strips, b"data:image/png"]


def contents(folder=RUN):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def holders(secrets, folder=RUN):
    return [file for file, held in contents(folder).items() if any(s in held for s in secrets)]


def test_no_image_is_left_and_the_results_are_as_they_were(secrets, capsys):
    before = contents()
    assert len(holders(secrets)) == 14
    purge_folder(RUN, is_dry_run=True)
    foreseen = re.findall("^  - .*", capsys.readouterr().out, re.MULTILINE)
    assert contents() == before

    output = fedgant("purge", RUN)
    assert re.findall("^  - .*", output, re.MULTILINE) == foreseen
    for words in ("Shared images: 2 files", "held-out images", "rescored/1/report.html", "score`"):
        assert words in output
    assert holders(secrets) == []
    run, after = RunFolder(RUN), contents()
    state = run.store.load()
    stored = {file.stem for file in (RUN / "state/files").iterdir()}
    assert stored == {state.charter.initial_model, state.final_model}
    changed = {file for file, content in after.items() if before.get(file) != content}
    assert changed == {run.purge_mark, run.page, RUN / "rescored/1/report.html"}
    assert [path.name for path in run.rescored.iterdir()] == ["1"]

    purge_folder(RUN, is_dry_run=False)
    assert "already purged" in capsys.readouterr().out
    assert contents() == after


def test_the_other_commands_work_afterwards(secrets, capsys):
    purge_folder(RUN, is_dry_run=False)
    verify_folder(RUN, RECEIPTS, MODEL)
    output = capsys.readouterr().out
    assert "which `fedgant purge` has deleted" in output
    assert "a false set could give any payout" in output
    assert "APART FROM" not in output
    export_folder(RUN, Path("copy"))
    verify_folder(Path("copy"), RECEIPTS, None)
    present_folder(RUN)
    show_status(str(RUN), None, watch=False, as_json=False)
    assert "`fedgant purge` was run" in capsys.readouterr().out
    with pytest.raises(InputError, match="has been purged"):
        score_again(RUN, [], None, "cpu")
    for command in ("predict", "evaluate"):
        fedgant(command, RUN, "--data=north.npz", f"--model={MODEL}")
    fedgant("check", *SITES, *flags(SETTINGS | {"weights": RUN}))
    assert holders(secrets) == holders(secrets, Path("copy")) == []

    # Purging excuses no change to what is kept.
    run = RunFolder(RUN)
    run.blobs.path(run.store.load().final_model).unlink()
    with pytest.raises(FedgantError, match="is missing"):
        verify_folder(RUN, [], None)


@pytest.mark.parametrize("deletions", [1, 12, 22])
def test_a_purge_that_is_cut_short_verifies_and_is_finished_by_the_next(secrets, deletions):
    allowed, unlink = iter(range(deletions)), Path.unlink

    def until_killed(file, missing_ok=False):
        if file.suffix == ".safetensors" and next(allowed, None) is None:
            raise KeyboardInterrupt
        unlink(file, missing_ok)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "unlink", until_killed)
        with pytest.raises(KeyboardInterrupt):
            purge_folder(RUN, is_dry_run=False)
    assert holders(secrets)
    verify_folder(RUN, RECEIPTS, None)
    purge_folder(RUN, is_dry_run=False)
    assert holders(secrets) == []


def test_a_live_or_unfinished_run_is_refused():
    with pytest.raises(InputError, match="no run in"):
        purge_folder(RUN, is_dry_run=False)
    with coordinator(), pytest.raises(InputError, match="A coordinator is using"):
        purge_folder(RUN, is_dry_run=False)
    with pytest.raises(InputError, match="has finished 0 of its 2 rounds"):
        purge_folder(RUN, is_dry_run=False)
    assert not RunFolder(RUN).is_purged
