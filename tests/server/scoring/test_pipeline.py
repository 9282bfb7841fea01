"""Scoring on real images, with models that were really trained."""

import dataclasses

import pytest
import torch

from fedgant.client.training import train
from fedgant.common.config.settings import ScoringSettings, TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.inference import Classifier
from fedgant.common.models import build_model
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors import encode, snapshot
from fedgant.server.scoring.dossiers import Dossier, Evidence
from fedgant.server.scoring.pipeline import score
from support.datasets import LABELS, pictures

SPEC = ImageSpec(classes=tuple(LABELS), shape=(1, 28, 28))


def classifier():
    return Classifier(build_model("cnn", SPEC, 0), SPEC, torch.device("cpu"))


def images(classes, count, skip=0):
    parts = [torch.tensor(pictures(name, count, skip))[:, None] for name in SPEC.classes[:classes]]
    return Images(torch.cat(parts), torch.arange(classes).repeat_interleave(count))


def trained(data):
    learner = classifier()
    list(train(learner, data, TrainingSettings(epochs=8, batch_size=8), 0, lambda: None))
    return snapshot(learner.model)


@pytest.fixture(scope="module")
def joint():
    return trained(images(3, 60))


@pytest.fixture(scope="module")
def dossiers(joint):
    def dossier(name, classes, skip):
        data = images(classes, 40, skip)
        model = trained(data)
        shared = images(classes, 10, skip + 40)
        return Dossier(
            name, Evidence(data.histogram(3), shared, lambda: model, lambda: joint), 2, 2
        )

    return [dossier("all", 3, 100), dossier("two", 2, 200), dossier("one", 1, 250)]


def scored(joint, dossiers, steps=5, gant=(), **settings):
    settings = ScoringSettings(gant={"steps": steps, **dict(gant)}, **settings)
    return score(classifier(), joint, dossiers, settings, 0, lambda _: None)


def test_the_generated_set_covers_each_class_and_ranks_the_clients(joint, dossiers):
    scores = scored(joint, dossiers, steps=200, budget=100)
    everything, two, one = scores.clients
    assert min(scores.test_set.histogram(3)) > 500
    real = images(3, 60)
    for label in range(3):
        generated = scores.test_set.x[scores.test_set.y == label].float().mean(0)
        distances = [(real.x[real.y == n].float().mean(0) - generated).norm() for n in range(3)]
        assert min(distances) == distances[label]
    assert everything.share > two.share > one.share
    assert everything.gant > two.gant > one.gant
    assert sum(float(client.payout) for client in scores.clients) == pytest.approx(100)
    assert scores.notes == ()


def test_the_joint_model_steers_gant_and_not_a_plain_gan(joint, dossiers):
    other = dossiers[2].evidence.audition_model()
    plain = {"alpha": 0, "beta": 0, "mu": 0}

    def generator(model, gant):
        return encode(scored(model, dossiers, gant=gant).generator)

    assert generator(joint, {}) != generator(other, {})
    assert generator(joint, plain) == generator(other, plain)


def test_local_model_chooses_the_gant_field(joint, dossiers):
    never_reported = dataclasses.replace(dossiers[2].evidence, last_round_model=None)
    chosen = [dossiers[1], Dossier("silent", never_reported)]
    two, silent = scored(joint, chosen, steps=100, local_model="last-round").clients
    # Its last-round model is the joint model, which labelled the test set.
    assert two.gant == two.gant_last_round == pytest.approx((2 / 3) ** 0.5, abs=0.01)
    assert (silent.gant, silent.gant_last_round) == (None, None)
    assert silent.gant_audition > 0


def test_a_class_missing_from_the_test_set_is_named(dossiers):
    knows_only_bags = dossiers[2].evidence.audition_model()
    assert "sneaker (0) and trouser (0)" in scored(knows_only_bags, dossiers).notes[-1]


def test_the_notes_say_why_there_are_no_shares(joint, dossiers):
    idle = scored(joint, [dataclasses.replace(d, rounds_credited=0) for d in dossiers])
    assert [client.share for client in idle.clients] == [None] * 3
    assert idle.notes[0].startswith("There are no shares")
    assert "no client completed its audition" in scored(joint, [Dossier("late", None)]).notes[0]
