import os
import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedgant.client.evidence import set_aside_samples
from fedgant.client.training.loop import batches, train
from fedgant.client.training.trainer import Trainer
from fedgant.common.config.settings import TrainingSettings
from fedgant.common.data.images import Images
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.plan import ImageSpec
from fedgant.common.tensors.state_dicts import snapshot
from support.commands import QUICK, fedgant, flags
from support.datasets import pictures
from support.states import new_run


@given(st.integers(2, 200), st.integers(2, 40))
def test_every_image_is_used_once_and_no_batch_has_just_one(count, size):
    parts = [torch.arange(count)[batch] for batch in batches(count, size)]
    assert sorted(torch.cat(parts).tolist()) == list(range(count))
    assert all(2 <= len(part) <= size + 1 for part in parts)


def test_the_sample_batch_has_every_class_and_is_kept_out_of_the_audition():
    data = Images(torch.arange(100), torch.tensor([0] * 74 + [1] * 25 + [2]))
    samples, rest = set_aside_samples(data, 9, seed=0)
    assert samples.histogram(3) == [6, 2, 1]
    assert sorted([*samples.x.tolist(), *rest.tolist()]) == list(range(100))


def test_copies_of_a_shared_image_are_kept_out_of_the_audition_too():
    data = Images(torch.arange(100).repeat(3), torch.zeros(300, dtype=torch.int64))
    samples, rest = set_aside_samples(data, 20, seed=0)
    assert set(data.x[rest].tolist()) == set(range(100)) - set(samples.x.tolist())
    all_alike = Images(torch.zeros(16), torch.zeros(16, dtype=torch.int64))
    assert len(set_aside_samples(all_alike, 2, seed=0)[1]) == 14


def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_weights():
    spec = ImageSpec(classes=("bag", "trouser"), shape=(1, 28, 28))
    x = torch.cat([torch.tensor(pictures(name, 32)) for name in spec.classes])
    data = Images(x[:, None], torch.arange(2).repeat_interleave(32))

    def losses_in(precision):
        model, seen = build_model("cnn", spec, 0), set()
        model.register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
        settings = TrainingSettings(epochs=4, precision=precision)
        losses = list(train(Classifier(model, spec, torch.device("cpu")), data, settings, 0, int))
        assert seen == {getattr(torch, precision)}
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}
        return losses

    assert losses_in("bfloat16") == pytest.approx(losses_in("float32"), abs=0.02)


class Unusual(nn.Module):
    """Has a weight that is a slice, one with a sparse gradient, and one that is used late."""

    def __init__(self):
        super().__init__()
        self.sliced = nn.Parameter(torch.zeros(2, 3)[:, 0])
        self.sparse = nn.Embedding.from_pretrained(torch.zeros(1, 2), freeze=False, sparse=True)
        self.late = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        logits = self.sliced + self.sparse(torch.zeros(len(x), dtype=torch.int64))
        return logits + self.late if self.sliced.any() else logits


def test_a_users_own_model_is_trained_by_plain_sgd():
    spec = ImageSpec(classes=("a", "b"), shape=(1, 1, 1))
    data = Images(torch.zeros(2, 1, 1, 1, dtype=torch.uint8), torch.tensor([0, 0]))
    changes = {"model": "own:model", "training": TrainingSettings(epochs=2, lr=1, momentum=0.5)}
    plan, model = new_run().charter.plan.model_copy(update=changes), Unusual()
    trainer = Trainer(plan, "a", Classifier(model, spec, torch.device("cpu")), data, None)
    diff = trainer.train_round(1, snapshot(model), int).diff
    # After a first step of 1/2 for two of them, the gradient is 1 - sigmoid(2).
    for name, step in {"sliced": 0.869203, "sparse.weight": 0.869203, "late": 0.119203}.items():
        assert diff[name].flatten().tolist() == pytest.approx([step, -step])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the variables are for x86")
def test_a_cpu_without_bfloat16_is_warned_of():
    older = os.environ | {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    settings = flags(QUICK | {"training.precision": "bfloat16"})
    output = fedgant("check", "--device=cpu", *settings, env=older)
    assert "training.precision is bfloat16, which cpu can only imitate" in output
