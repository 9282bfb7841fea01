from pathlib import Path

import pytest
import torch
from torch import nn

from fedgant.common.config.loader import load_settings
from fedgant.common.errors import InputError
from fedgant.server.startup.preparation import create_or_resume, prepare
from fedgant.server.storage.folders import RunFolder
from support.ecosystem import with_softmax
from support.models import linear

TASK = {"data.classes": ["a", "b"], "data.shape": [1, 28, 28], "model": "own:model"}


def prepared(model, **changes):
    return prepare(load_settings(None, defaults=TASK | changes), [], torch.device("cpu"), model)


def holding(buffer):
    model = linear(2)
    model.register_buffer("mask", buffer)
    return model


class HidesTensors(nn.Linear):
    def get_extra_state(self):
        return {"centres": [torch.ones(2)]}


class SizesItself(nn.Flatten):
    def forward(self, images):
        self.register_buffer("largest", images.amax(0))
        return super().forward(images)


class AlwaysDrops(nn.Module):
    def forward(self, x):
        return x + nn.functional.dropout(torch.ones(64)).mul(torch.arange(64)).sum()


class NeedsLabels(nn.Linear):
    def forward(self, images, labels):
        pass


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (HidesTensors(1, 1), "has _extra_state in its state dict"),
        (holding(torch.eye(2).to_sparse()), "has mask in its state dict"),
        (holding(torch.ones(2, dtype=torch.complex64)), "has mask in its state dict"),
        (linear(2).to("meta"), "has 1.weight in its state dict"),
        (holding(torch.tensor([0, -torch.inf])), "infinity in mask.*persistent=False"),
        (nn.Sequential(SizesItself(), nn.Linear(784, 2)), "first called: .* '0.largest'"),
        (NeedsLabels(1, 1), "must take a batch of images alone"),
        (linear(1), "gives 1 output for an image.*even if there are only two"),
        (linear(1).append(nn.Flatten(0)), "gives 1 output for an image"),
        (nn.Conv2d(1, 2, 25), "gives 2x4x4 outputs.*pooling"),
        (nn.Sequential(nn.Flatten(), nn.RNN(784, 5)), "returns a tuple with item 0"),
    ],
)
def test_a_model_that_no_round_could_use_is_refused_for_its_real_fault(model, expected):
    with pytest.raises(InputError, match=expected) as refusal:
        prepared(model)
    assert "data.shape" not in str(refusal.value)


@pytest.mark.parametrize(
    ("layers", "output", "expected"),
    [
        ([], "logits", ""),
        ([nn.LogSoftmax(1)], "logits", ""),
        ([nn.BatchNorm1d(2)], "logits", ""),
        ([nn.Softmax(1)], "probabilities", "The model ends in softmax"),
        ([nn.Softmax(0)], "logits", "Warning: the model ends in Softmax"),
        (
            [nn.Sigmoid(), nn.Unflatten(1, (2, 1, 1))],
            "logits",
            "Warning: the model ends in Sigmoid",
        ),
        ([nn.Dropout()], "logits", ""),
        ([AlwaysDrops()], "logits", "Warning: the model gives other answers"),
        ([nn.BatchNorm1d(2, momentum=0.01)], "logits", "Warning: the model has BatchNorm"),
    ],
)
def test_what_would_spoil_a_run_unnoticed_is_said(layers, output, expected, logged):
    preparation = prepared(linear(2).extend(layers))
    assert preparation.plan.images.output == preparation.classifier.images.output == output
    assert [line[: len(expected)] for line in logged] == ([expected] if expected else [])
    # Released clients refuse a key that they do not know.
    assert ("output" in preparation.plan.to_wire()) == (output == "probabilities")


MULTI_LABEL = {"data.task": "multi-label"}


def test_in_a_multi_label_run_a_final_sigmoid_trains_as_its_logits_would():
    model = linear(2)
    x = torch.randint(256, (4, 1, 28, 28), generator=torch.Generator().manual_seed(0))
    plain = prepared(model, **MULTI_LABEL).classifier
    ended = prepared(nn.Sequential(model, nn.Sigmoid()), **MULTI_LABEL).classifier
    assert (plain.images.output, ended.images.output) == ("logits", "probabilities")
    assert torch.allclose(ended.predict(x), plain.predict(x), atol=1e-5)
    for classifier in (plain, ended):
        classifier.task.loss(classifier(x), torch.eye(2).repeat(2, 1)).backward()
    for first, second in zip(plain.parameters(), ended.parameters(), strict=True):
        assert torch.allclose(first.grad, second.grad, atol=1e-5)


@pytest.mark.parametrize("layer", [nn.Softmax(1), nn.LogSoftmax(1)])
def test_in_a_multi_label_run_a_final_softmax_is_refused(layer):
    with pytest.raises(InputError, match=r"ends in softmax, .* Remove that last step"):
        prepared(linear(2).append(layer), **MULTI_LABEL)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
def test_a_model_object_with_a_computed_weight_is_copied():
    model = nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(784, 2)))
    copied = prepared(model).classifier.model
    assert copied[1].weight_v is not model[1].weight_v
    assert torch.equal(copied[1].weight_v, model[1].weight_v)


def test_a_timm_models_own_normalisation_is_held_against_the_runs(logged):
    model = linear(2)
    model.pretrained_cfg = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.2, 0.2)}
    prepared(model, **{"data.mean": 0.5, "data.std": 0.2})
    assert not logged
    prepared(model, **{"data.std": 0.2})
    (warning,) = logged
    assert "trained with a data.mean of [0.5]" in warning


def test_an_initial_model_has_its_spectral_norm_fitted():
    model = nn.Sequential(nn.Flatten(), nn.utils.spectral_norm(nn.Linear(784, 2)))
    weight = prepared(model).classifier.model[1].weight.detach()
    assert torch.linalg.matrix_norm(weight, 2) == pytest.approx(1, rel=0.05)


def test_a_resumed_run_keeps_the_normalisation_and_the_output_that_it_began_with(logged):
    settings, folder = load_settings(None, defaults=TASK), RunFolder(Path("run"))
    older = prepared(linear(2), **{"data.mean": 0.5})
    with folder.claimed():
        create_or_resume(folder, settings, [], older)
        resumed = create_or_resume(folder, settings, [], prepared(with_softmax(2)))
    assert resumed.plan.images == older.plan.images
    black = torch.zeros(1, 1, 28, 28)
    assert resumed.classifier.normalised(black).mean() == -0.5
    assert resumed.classifier.predict(black).sum() == pytest.approx(1)
    assert "keeps what it began with" in logged[-1]
