from pathlib import Path

import pytest

from fedgant.common.errors import InputError
from fedgant.server.logic import events
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.lookup import check_folder, choose_folder, folder_to_manage
from support.states import new_run

RUNS, SETTINGS = Path("runs"), new_run().settings


@pytest.fixture
def folder():
    folder = RunFolder(RUNS / "earlier")
    with folder.claimed():
        folder.store.create(new_run().charter)
    return folder


def is_resumed(folder, settings=SETTINGS, sites=()):
    return choose_folder(RUNS, settings, sites).path == folder.path


def test_only_an_idle_unfinished_run_with_the_same_settings_is_resumed(folder):
    assert is_resumed(folder)
    assert not is_resumed(folder, new_run(rounds=3).settings)
    assert not is_resumed(folder, sites=["/photos"])
    with folder.claimed():
        assert not is_resumed(folder)
    folder.store.append(events.RunFinished())
    assert not is_resumed(folder)


def test_a_finished_run_is_never_overwritten(folder):
    folder.store.append(events.RunFinished())
    with pytest.raises(InputError, match="holds a finished run"):
        check_folder(folder, SETTINGS, [], allow_finished=False)


def test_a_changed_setting_is_named(folder):
    with pytest.raises(InputError, match=r"federation\.rounds: was 2, is now 3"):
        check_folder(folder, new_run(rounds=3).settings, [], allow_finished=False)


def test_a_run_that_is_passed_over_is_named_with_its_difference(folder, logged):
    assert not is_resumed(folder, new_run(rounds=3).settings)
    assert "runs/earlier, whose settings differ: federation.rounds: was 2" in logged[0]


def test_a_folder_of_runs_stands_for_its_one_unfinished_run(folder):
    assert folder_to_manage(RUNS).path == folder.path
    assert folder_to_manage(RUNS / "new").path == RUNS / "new"
    folder.store.append(events.RunFinished())
    with pytest.raises(InputError, match="not clear which is meant"):
        folder_to_manage(RUNS)


def test_a_users_own_file_is_not_overwritten():
    Path("report.json").write_text("mine")
    with pytest.raises(InputError, match=r"report\.json would be overwritten"):
        check_folder(RunFolder(Path()), SETTINGS, [], allow_finished=False)


def test_two_coordinators_cannot_share_a_folder(folder):
    second = RunFolder(folder.path).claimed()
    with folder.claimed(), pytest.raises(InputError, match="Another coordinator is using"), second:
        pass
