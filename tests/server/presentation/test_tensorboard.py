import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedgant.server.presentation.tensorboard import LiveEvents
from fedgant.server.storage.folders import RunFolder
from support.reports import released


@pytest.fixture
def run():
    return RunFolder(released(4, Path()) / "finished")


def after(run, rounds):
    state = run.store.load()
    return replace(state, rounds=state.rounds[:rounds])


def test_a_watcher_and_a_later_reader_see_each_round_once_across_a_resume(run):
    def steps(reader):
        return [point.step for point in reader.Reload().Scalars("loss/train")]

    def reader():
        return EventAccumulator(str(run.events.parent), purge_orphaned_data=False)

    first, watcher = LiveEvents(run.events, pytest.fail), reader()
    first.catch_up(after(run, 1))
    assert steps(watcher) == [1]
    first.catch_up(after(run, 2))
    # The coordinator dies in the middle of a write, and after the next round has closed.
    run.events.write_bytes(run.events.read_bytes()[:-9])
    resumed = LiveEvents(run.events, pytest.fail)
    resumed.catch_up(after(run, 4))
    resumed.catch_up(after(run, 5))
    assert steps(watcher) == steps(reader()) == [1, 2, 3, 4, 5]


def test_a_file_that_cannot_be_written_is_logged_once(run):
    run.events.parent.write_text("in the way")
    events = LiveEvents(run.events, (log := []).append)
    events.catch_up(after(run, 1))
    events.catch_up(after(run, 2))
    assert [line.split(":")[0] for line in log] == ["No more TensorBoard events are written"]


def test_without_tensorboard_nothing_is_written(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    LiveEvents(run.events, pytest.fail).catch_up(after(run, 1))
    assert not run.events.parent.exists()
