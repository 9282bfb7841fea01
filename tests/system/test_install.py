"""The package as pip installs it, away from the checkout."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import REPOSITORY
from support.commands import QUICK, fedgant, flags

PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def call(*command, **options):
    return subprocess.check_output(command, text=True, **options)


def from_wheel():
    call(sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir=dist", REPOSITORY)
    (wheel,) = Path("dist").iterdir()
    return wheel


def from_git_url():
    """A commit of the files as they are now, so that the test sees work in progress."""
    copy = Path("repository").absolute()
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in call(*listing, cwd=REPOSITORY).split("\0"):
        if (REPOSITORY / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, copy / name)
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init", "--quiet"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call(*git, *step)
    return f"git+{copy.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git_url])
def test_an_installed_fedgant_runs_beside_the_users_own_modules(source):
    environment = Path("environment").absolute()
    venv.create(environment)
    python = environment / "bin/python"
    # Lends the dependencies. The .pth files in there, such as the checkout's, are not read.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(python, *PIP, "install", *OFFLINE, "--ignore-installed", source())

    Path("work").mkdir()
    for name in ("server", "client", "common", "cli", "proto"):
        Path(f"work/{name}.py").write_text("raise SystemExit('imported a file of the user')")
    where = call(python, "-c", "import fedgant; print(*fedgant.__path__)", cwd="work")
    assert where.split() == [str(packages / "fedgant")]
    settings = flags(QUICK | {"federation.clients": 1})
    fedgant("run", "--out=run", *settings, program=environment / "bin/fedgant", cwd="work")
    assert json.loads(Path("work/run/report.json").read_text())["clients"][0]["gant"] > 0
    assert Path("work/run/report.html").exists()


def test_the_floors_of_grpc_and_protobuf_are_those_that_the_stubs_are_checked_on():
    """`make check-stubs` loads the stubs on the versions in proto/requirements.txt."""
    checked = dict(
        re.findall(
            r"^([\w-]+)==(\S+)", (REPOSITORY / "proto/requirements.txt").read_text(), re.MULTILINE
        )
    )
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (REPOSITORY / "pyproject.toml").read_text()))
    for name in ("grpcio", "protobuf"):
        assert floors[name] == checked[name]
