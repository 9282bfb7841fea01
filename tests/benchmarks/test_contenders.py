"""The speed benchmarks reach into the client, so a change there can break them unseen."""

import json

from benchmarks.speed import contenders


def test_the_nudged_clients_finish_a_run(tmp_path):
    with contenders.fedgant(tmp_path, 2, 1, {"model": "cnn"}) as coordinator:
        coordinator.communicate(timeout=120)
    assert coordinator.returncode == 0
    (row,) = json.loads((tmp_path / "run" / "report.json").read_text())["rounds"]
    assert len(row["reported"]) == 2
    assert (row["train_loss"], row["client_accuracy"]) == (1.0, 0.5)
