import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedgant.server.logic.events import RoundClosed
from fedgant.server.presentation.tensorboard import TensorBoardWriter
from fedgant.server.storage.folders import RunFolder
from support.reports import released


@pytest.fixture
def run():
    return RunFolder(released(4, Path()) / "finished")


def closing(run, number):
    """What an observer is told when that round closes."""
    state = run.store.load()
    before, after = (replace(state, rounds=state.rounds[:n]) for n in (number - 1, number))
    return RoundClosed(model="m", evaluation=None, at=0), before, after


def test_a_watcher_and_a_later_reader_see_each_round_once_across_a_resume(run, logged):
    def steps(reader):
        return [point.step for point in reader.Reload().Scalars("loss/train")]

    def reader():
        return EventAccumulator(str(run.tensorboard_file.parent), purge_orphaned_data=False)

    first, watcher = (
        TensorBoardWriter(run.tensorboard_file),
        reader(),
    )
    first.observe(*closing(run, 1))
    assert steps(watcher) == [1]
    first.observe(*closing(run, 2))
    # The coordinator dies in the middle of a write, and after the next round has closed.
    run.tensorboard_file.write_bytes(run.tensorboard_file.read_bytes()[:-9])
    resumed = TensorBoardWriter(run.tensorboard_file)
    resumed.observe(*closing(run, 4))
    resumed.observe(*closing(run, 5))
    assert steps(watcher) == steps(reader()) == [1, 2, 3, 4, 5]
    assert logged == []


def test_a_file_that_cannot_be_written_is_logged_once(run, logged):
    run.tensorboard_file.parent.write_text("in the way")
    events = TensorBoardWriter(run.tensorboard_file)
    events.observe(*closing(run, 1))
    events.observe(*closing(run, 2))
    assert [line.split(":")[0] for line in logged] == ["No more TensorBoard events are written"]


def test_without_tensorboard_nothing_is_written(run, monkeypatch, logged):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    TensorBoardWriter(run.tensorboard_file).observe(*closing(run, 1))
    assert not run.tensorboard_file.parent.exists()
    assert logged == []
