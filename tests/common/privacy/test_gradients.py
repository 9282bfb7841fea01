import copy

import pytest
import torch
import torchvision
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn

from fedgant.common.errors import InputError
from fedgant.common.models.build import build_model
from fedgant.common.models.classifier import Classifier
from fedgant.common.models.layers import freeze
from fedgant.common.plan import ImageSpec
from fedgant.common.privacy.gradients import (
    ClippedGradients,
    check_single_images,
    statistics_to_freeze,
)
from support.datasets import pictures

SPEC = ImageSpec(classes=("bag", "trouser"), shape=(1, 28, 28))
X = torch.cat([torch.tensor(pictures(name, 4)) for name in SPEC.classes])[:, None]
Y = torch.arange(2).repeat_interleave(4)


def classifier_of(model, spec=SPEC):
    return Classifier(model, spec, torch.device("cpu")).train()


def clipped_sum(classifier, x, y, max_norm=1.0, **options):
    gradients = ClippedGradients(classifier, max_norm, **options)
    sums = [torch.zeros(p.shape) for p in gradients.parameters]
    gradients.add_to(sums, x, y)
    return torch.cat([one.flatten() for one in sums])


def two_pixels():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2, bias=False))
    nn.init.zeros_(model[1].weight)
    return classifier_of(model, ImageSpec(classes=("a", "b"), shape=(1, 1, 2)))


def test_a_sum_by_hand():
    # One gradient is (-1/2, 1/2) times (0.6, 0.8), of length 0.707, and one (1/2, -1/2) times
    # (0.2, 0).
    x, y = torch.tensor([[[[153, 204]]], [[[51, 0]]]]), torch.tensor([0, 1])
    cut, whole = torch.tensor([-0.3, -0.4, 0.3, 0.4]) * 0.5**0.5, torch.tensor([0.1, 0, -0.1, 0])
    assert torch.allclose(clipped_sum(two_pixels(), x, y, 0.5), cut + whole, atol=1e-4)
    weighted = clipped_sum(two_pixels(), x, y, 0.5, class_weights=(3, 0.5))
    assert torch.allclose(weighted, 3 * cut + 0.5 * whole, atol=1e-4)
    assert ClippedGradients(two_pixels(), 0.5, (3, 0.5)).bound == 1.5


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", ["cnn", "group-norm-cnn"])
def test_it_is_the_sum_that_opacus_makes(name):
    model = build_model(name, SPEC, 0).to(memory_format=torch.contiguous_format)
    theirs = GradSampleModule(copy.deepcopy(model), loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(theirs.parameters()),
        noise_multiplier=0,
        max_grad_norm=0.5,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    nn.functional.cross_entropy(theirs(X / 255), Y, reduction="sum").backward()
    optimizer.clip_and_accumulate()
    expected = torch.cat([p.summed_grad.flatten() for p in theirs.parameters()])
    assert (clipped_sum(classifier_of(model), X, Y, 0.5) - expected).norm() < 1e-3 * expected.norm()


class Mixing(nn.Linear):
    def forward(self, x):
        return super().forward((x - x.mean(0) / 2).flatten(1) * 100)


class Trapped(nn.Linear):
    """It overflows for the brightest image alone."""

    def forward(self, x):
        is_target = x.mean() >= (X / 255).mean((1, 2, 3)).max() - 1e-6
        return super().forward(x.flatten(1) * torch.where(is_target, torch.inf, 1))


@pytest.mark.parametrize("layer", [Mixing, Trapped])
@pytest.mark.parametrize("options", [{}, {"class_weights": (0.5, 4)}, {"is_mixed": True}])
def test_no_image_moves_the_sum_beyond_the_bound_whatever_the_model(layer, options):
    torch.manual_seed(0)
    classifier = classifier_of(layer(784, 2))
    whole, bound = (
        clipped_sum(classifier, X, Y, **options),
        ClippedGradients(classifier, 1, **options).bound,
    )
    moves = [
        float((whole - clipped_sum(classifier, X[keep], Y[keep], **options)).norm())
        for keep in ~torch.eye(len(X), dtype=torch.bool)
    ]
    assert all(move <= bound for move in moves)
    assert max(moves) > 0.99 * bound


def test_multi_label_weights_stay_in_the_loss():
    spec = SPEC.model_copy(update={"task": "multi-label"})
    classifier, y = classifier_of(Mixing(784, 2), spec), torch.tensor([[1, 1]])
    assert ClippedGradients(classifier, 1, (9, 1)).bound == 1
    assert clipped_sum(classifier, X[:1], y, class_weights=(9, 1)).norm() <= 1


def test_a_model_that_mixes_the_images_of_a_test_is_refused():
    norm = nn.BatchNorm2d(1, track_running_stats=False)
    for model in (Mixing(784, 2), nn.Sequential(norm, nn.Flatten(), nn.Linear(784, 2))):
        with pytest.raises(InputError, match="depends on the rest of the batch"):
            check_single_images(classifier_of(model), "it")


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(784, 2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x.flatten(1))


def test_a_model_that_changes_a_buffer_is_refused():
    norms = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    for layer in (Counting(), *(norm(nn.Linear(784, 2)) for norm in norms)):
        with pytest.raises(InputError, match="may not change a buffer"):
            check_single_images(classifier_of(nn.Sequential(nn.Flatten(), layer)), "it")


@pytest.mark.parametrize("task", ["single-label", "multi-label"])
def test_no_image_changes_how_another_is_read_in_a_test(task):
    spec = ImageSpec(
        classes=("a", "b"), shape=(1, 1, 2), std=(0.5,), output="probabilities", task=task
    )
    classifier, x = classifier_of(nn.Flatten(), spec), torch.tensor([[[[32, 96]]], [[[255, 9]]]])
    assert classifier.predict(x)[0].equal(classifier.predict(x[:1])[0])


def test_untrained_batch_norm_is_refused_and_trained_is_kept():
    model = torchvision.models.resnet18(num_classes=2)
    spec = ImageSpec(classes=SPEC.classes, shape=(3, 32, 32))
    with pytest.raises(InputError, match=r"bn1, .* are untrained.*weights: imagenet.*GroupNorm"):
        statistics_to_freeze(model, frozenset())
    model(torch.rand(2, *spec.shape))
    with pytest.raises(InputError, match="must train on one image at a time"):
        check_single_images(classifier_of(model, spec), "resnet18")
    statistics = statistics_to_freeze(model, frozenset())
    assert statistics == {name for name, _ in model.named_buffers()}
    freeze(model, statistics)
    check_single_images(classifier_of(model, spec), "resnet18")
