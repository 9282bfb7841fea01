import pytest
import torch
from hypothesis import settings

from benchmarks.faults.processes import Command
from support.logs import collecting

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# On a busy machine, torch's threads spend most of their time waiting for each other.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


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
        commands.append(Command(tmp_path, f"command-{len(commands)}", arguments).start())
        return commands[-1]

    yield start
    for command in commands:
        command.kill()
