"""Who may read what a run writes. Under Compose, the host's user is not the files' owner."""

import errno
import os
from pathlib import Path

import pytest

from fedgant.common.errors import explained
from fedgant.server.storage.folders import RunFolder
from support.commands import QUICK, fedgant, flags
from support.datasets import write_folder

FOR_ALL = (
    *("model.safetensors", "report.json", "report.xlsx", "*.csv", "*.png", "evidence/*"),
    *("tensorboard/*", "state/run.sqlite", "clients/*/run-id"),
    *("report.sig", "state/key-fingerprint"),
)
OWN_DATA = {"data.shape": "[1,28,28]", "federation.rounds": 1, "audition.epochs": 1}


@pytest.fixture(autouse=True)
def _the_usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def files_in(folder):
    return {path for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size}


def open_to_others(folder):
    return {path for path in files_in(folder) if path.stat().st_mode & 0o077}


def matching(folder, *patterns):
    return {path for path in files_in(folder) if any(map(path.match, patterns))}


@pytest.mark.parametrize("evidence", ["samples", "private"])
def test_only_the_results_of_a_run_on_private_images_are_open_to_others(evidence):
    write_folder("north", bag=24, trouser=24)
    settings = OWN_DATA | {"scoring.gant.steps": 1, "scoring.evidence": evidence}
    fedgant("run", "--out=run", "--data=north", *flags(settings))
    fedgant("score", "run")
    fedgant("export", "run", "export")
    # A client's page has no generated images, and those from private summaries may be shown.
    pages = "clients/*/report.html" if evidence == "samples" else "report.html"
    assert open_to_others("run") == matching("run", *FOR_ALL, pages)
    assert open_to_others("export") == files_in("export")

    for path in files_in("run"):
        path.chmod(0o644)
    with RunFolder(Path("run")).claimed():
        assert not open_to_others("run/state/files") | open_to_others("run/gant")


def test_the_page_of_a_run_on_public_data_is_open_to_others():
    fedgant("run", "--out=run", *flags(QUICK | {"federation.clients": 1}))
    assert open_to_others("run") == matching("run", *FOR_ALL, "report.html")


def test_a_user_who_is_kept_out_is_told_the_way_in():
    message = str(explained(PermissionError(errno.EACCES, "Permission denied", "run/gant/a")))
    assert message.startswith("Cannot use run/gant/a: Permission denied. Run this as the user")
