"""Real processes die at each commit point, and the run comes out as if none had."""

import os
import signal
import time

from benchmarks.faults.commit_points import crashing
from benchmarks.faults.processes import Command
from benchmarks.faults.trial import Trial
from fedgant.server.logic import events
from support.commands import QUICK, eventually, shortcuts
from support.datasets import write_npz


def test_a_crash_at_each_commit_point_changes_nothing(tmp_path):
    images = write_npz(tmp_path / "images.npz", bag=40, sneaker=40).absolute()
    settings = QUICK | {"data.train": images, "data.shape": "[1,8,8]", "scoring.gant.steps": 2}
    settings |= {"evaluation.holdout": 0.25, "evaluation.keep": "best"}
    settings |= {"training.class_weights": "balanced", "federation.server_optimizer": "yogi"}
    join = ["--share-samples", f"--data-root={tmp_path}"]
    undisturbed = Trial(tmp_path / "undisturbed", settings, shortcuts(), join).play()
    crashed = Trial(
        tmp_path / "crashed", settings, shortcuts(crashing(tmp_path / "visited")), join
    ).play()
    assert crashed.differences(undisturbed) == []
    assert crashed.acknowledged()

    points = [marker.read_text().split(" in ")[0] for marker in (tmp_path / "visited").iterdir()]
    for kind in {event.kind for event in undisturbed.history()}:
        assert {f"while committing {kind}", f"after committing {kind}"} <= set(points)
    for file in ("run.sqlite", "N.safetensors", "report.json", "unsent.json", "receipt.json"):
        assert {f"before renaming {file}", f"after renaming {file}"} <= set(points)
    restarts = sum(isinstance(event, events.RunStarted) for event in crashed.history())
    assert restarts > 30


def test_a_crash_at_each_commit_point_of_the_retraining_changes_nothing(tmp_path):
    images = write_npz(tmp_path / "images.npz", bag=40, sneaker=40).absolute()
    settings = QUICK | {"data.train": images, "data.shape": "[1,8,8]", "scoring.evidence": "none"}
    settings |= {"scoring.method": "retraining", "scoring.folds": 2}
    # A restarted client lacks the frozen tensors, and one that is not has exact ones for a while.
    settings |= {"training.freeze": "backbone", "compression.model": "8-bit"}
    settings |= {"evaluation.holdout": 0.25}
    join = ["--share-models", f"--data-root={tmp_path}"]
    undisturbed = Trial(tmp_path / "undisturbed", settings, shortcuts(), join).play()
    crash = crashing(tmp_path / "visited", only="retraining|solo|bundle|> carry_out")
    crashed = Trial(tmp_path / "crashed", settings, shortcuts(crash), join).play()
    assert crashed.differences(undisturbed) == []

    points = [marker.read_text().split(" in ")[0] for marker in (tmp_path / "visited").iterdir()]
    for kind in ("solo-received", "bundle-opened", "bundle-averaged", "retraining-ended"):
        assert {f"while committing {kind}", f"after committing {kind}"} <= set(points)


def test_a_crash_at_each_commit_point_of_sparse_compression_changes_nothing(tmp_path):
    images = write_npz(tmp_path / "images.npz", bag=40, sneaker=40).absolute()
    settings = QUICK | {"data.train": images, "data.shape": "[1,16,16]", "scoring.evidence": "none"}
    settings |= {"compression.diffs": "sparse", "compression.model": "sparse"}
    settings |= {"federation.rounds": 4, "training.freeze": "0"}
    join = [f"--data-root={tmp_path}"]
    undisturbed = Trial(tmp_path / "undisturbed", settings, shortcuts(), join).play()
    crash = crashing(tmp_path / "visited", only="publish|compress|round-closed|unsent.json")
    crashed = Trial(tmp_path / "crashed", settings, shortcuts(crash), join).play()
    assert crashed.differences(undisturbed) == []

    points = " ".join(marker.read_text() for marker in (tmp_path / "visited").iterdir())
    assert all(part in points for part in ("> publish", "after deleting unsent-changes"))


def test_a_crash_at_each_commit_point_of_an_amendment_stores_it_once(tmp_path):
    images = write_npz(tmp_path / "images.npz", bag=20, sneaker=20).absolute()
    settings = QUICK | {"data.train": images, "data.shape": "[1,8,8]", "scoring.evidence": "none"}
    settings |= {"federation.server_optimizer": "yogi", "federation.rounds": 1}
    crash = shortcuts(crashing(tmp_path / "visited", only="request_amendment|take_requests"))
    trial = Trial(tmp_path / "crashed", settings, crash, [f"--data-root={tmp_path}"])
    coordinator, made = trial.coordinator, []

    def amend(timeout, is_live):
        """Gives the command again until it succeeds, and restarts a coordinator that is killed."""
        words = ["amend", "run", "--set=federation.rounds=2", f"--set=audition.timeout={timeout}"]
        command = Command(trial.folder, "amend", words, crash).start()
        while (code := command.code) != 0:
            assert code in (None, -signal.SIGKILL), command.output
            if is_live and coordinator.code is not None:
                resume()
            if code:
                command.start()
            time.sleep(0.005)
        made.append(timeout)
        assert [a.changes[0].after for a in trial.run.store.load().amendments] == made

    def resume():
        starts = coordinator.output.count("It listens")
        coordinator.start()
        eventually(lambda: coordinator.code or coordinator.output.count("It listens") > starts)

    def points():
        return [marker.read_text() for marker in (tmp_path / "visited").iterdir()]

    try:
        resume()
        # A point that lies after one at which the event was stored needs a further amendment.
        for is_live in (True, False):
            for _ in range(3):
                amend(1000 + len(made), is_live)
            coordinator.kill()
    finally:
        coordinator.kill()
    for route in ("_keep_taking_amendments > take_requests", "request_amendment > take_requests"):
        met = {point.split(" in ")[0] for point in points() if route in point}
        for moment in ("while committing", "after committing"):
            assert f"{moment} settings-amended" in met
        assert {"after renaming amend-N.taken", "before renaming amend-N.answered"} <= met

    for leftover in trial.run.amend_requests():
        os.utime(leftover, (0, 0))
    longer = settings | {"federation.rounds": 2}
    undisturbed = Trial(tmp_path / "undisturbed", longer, shortcuts(), [f"--data-root={tmp_path}"])
    assert trial.play().differences(undisturbed.play()) == ["amendments"]
