import gc
import os
import tempfile
from pathlib import Path

# Two tests run at once, and torch's threads would spin while they wait for a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Each test has a cache folder of its own, in which matplotlib would list the fonts again.
os.environ.setdefault(
    "MPLCONFIGDIR", str(Path(tempfile.gettempdir(), f"fedgant-tests-{os.getuid()}"))
)

import pytest
import torch
from hypothesis import settings

from fedgant.server.scoring.gant import test_set
from support.commands import FEW_TEST_IMAGES, forked
from support.logs import collecting

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# On a busy machine, torch's threads spend most of their time waiting for each other.
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    # The longest go first, so that both workers end together.
    items.sort(key=lambda item: item.path.parent.name not in ("system", "cli"))
    # Each full collection would go through all of torch's objects.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def few_test_images():
    """Most of scoring's time goes to the generated images. Gives their real number."""
    real = test_set._SMALL_IMAGES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(test_set, "_SMALL_IMAGES", FEW_TEST_IMAGES)
        yield real


@pytest.fixture
def whole_test_set(few_test_images, monkeypatch):
    monkeypatch.setattr(test_set, "_SMALL_IMAGES", few_test_images)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user-state"))


@pytest.fixture
def logged():
    """The lines that this test's own thread logs."""
    with collecting([]) as lines:
        yield lines


@pytest.fixture
def launch(tmp_path):
    """Starts `fedgant` commands without waiting for torch to load. They end with the test."""
    commands = []

    def start(*arguments):
        commands.append(forked(tmp_path, f"command-{len(commands)}", arguments))
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
