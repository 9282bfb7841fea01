from pathlib import Path

import pytest
import torch

from fedgant.client import activity
from fedgant.client.connection import Connection
from fedgant.client.training.folds import FoldTrainer
from fedgant.client.training.trainer import Trainer
from fedgant.common.config.settings import Settings
from fedgant.common.data.images import Images
from fedgant.common.models.classifier import Classifier
from fedgant.common.tensors.state_dicts import weights_of
from fedgant.proto import coordinator_pb2 as pb
from support.clients import take_part
from support.datasets import write_npz
from support.states import plan_for
from support.wire import coordinator

NOISY = [{"scoring": {"evidence": "private"}}, {"privacy": {"epsilon": 3}}]


def trainer_of(images, **changes):
    training = {"epochs": 2, "batch_size": 8}
    settings = Settings(**{"training": training, "scoring": {"evidence": "none"}} | changes)
    plan = plan_for(settings, rounds=2, retraining_folds=2)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(784, 3))
    data = Images(torch.zeros(images, 1, 28, 28, dtype=torch.uint8), torch.arange(images) % 3)
    return Trainer(plan, "a", Classifier(model, plan.images, torch.device("cpu")), data, None)


def stated_during(trainer, work):
    """Each different thing that a heartbeat could have said."""
    said = []

    def look():
        said.append(trainer.meter.activity(with_progress=True))

    work({name: t.clone() for name, t in weights_of(trainer.model).items()}, look)
    look()
    return [one for before, one in zip([None, *said], said, strict=False) if one != before]


def in_a_round(trainer):
    return stated_during(trainer, lambda base, look: trainer.train_round(1, base, look))


def test_progress_follows_the_steps_and_speed_the_clock(monkeypatch):
    trainer = trainer_of(32)
    # Each step takes half a second.
    steps = []
    trainer.model.register_forward_hook(lambda model, *_: steps.append(model.training))
    monkeypatch.setattr(activity.time, "monotonic", lambda: sum(steps) / 2)
    said = in_a_round(trainer)
    assert sorted({one.progress for one in said}) == [0, 0.125, 0.25, 0.5, 0.625, 0.75, 1]
    assert said[-1] == pb.Activity(device="CPU", progress=1, images_per_second=16)


def test_a_solo_models_rounds_are_one_task_and_an_audition_that_stops_itself_has_no_progress():
    folds = FoldTrainer(trainer := trainer_of(32), None)
    said = stated_during(trainer, lambda start, look: folds.solo(0, start, look))
    assert (progress := [one.progress for one in said]) == sorted(progress)
    assert {0.25, 0.5, 0.75, 1} < set(progress)
    trainer = trainer_of(32, audition={"epochs": "auto"})
    said = stated_during(trainer, lambda base, look: trainer.audition(base, look, 2))
    assert not any(one.HasField("progress") for one in said)


@pytest.mark.parametrize("changes", NOISY)
def test_with_a_noisy_count_sites_of_any_size_say_the_same(changes):
    expected = [pb.Activity(device="CPU", progress=progress) for progress in (0, 0.5, 1)]
    assert in_a_round(trainer_of(17, **changes)) == expected
    assert in_a_round(trainer_of(50, **changes)) == expected


@pytest.mark.parametrize("withholds", [False, True])
def test_a_client_sends_its_activity_only_after_saying_so(monkeypatch, withholds):
    sent, real = [], Connection.next_task

    def next_task(connection, known, amendments, activity):
        sent.append(activity)
        return real(connection, known, amendments, activity)

    monkeypatch.setattr(Connection, "next_task", next_task)
    with coordinator({"federation.clients": 1}) as served:
        data = write_npz(Path("site.npz"), bag=8, trouser=8)
        said = take_part(served.address, data=data, withhold_activity=withholds)
        (client,) = served.status().clients
    assert any(sent) == ("the kind of device" in said) == (not withholds)
    assert (client.device, client.images_per_second > 0) == (
        ("", False) if withholds else ("CPU", True)
    )
