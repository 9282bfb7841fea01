import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from fedgant.common.config.settings import GantSettings
from fedgant.server.scoring.gant import losses

SETTINGS = GantSettings(alpha=0.5, beta=0.25, mu=0.3)
D_REAL, Y_REAL = tensor([0.5, 0.9]), tensor([0.0, 0.4])
D_FAKE, Y_FAKE = tensor([0.0, 0.5]), tensor([0.4, 0.8])


def test_y_by_hand():
    y = losses.doubt(tensor([[0.0, 1.0, 0.0], [0.7, 0.2, 0.1], [0.5, 0.0, 0.5]]))
    assert y.tolist() == pytest.approx([0, math.sqrt(0.09 + 0.04 + 0.01), math.sqrt(0.5)])


@given(st.lists(st.floats(-9, 9), min_size=2, max_size=12))
def test_y_is_the_distance_to_the_nearest_one_hot_vector(logits):
    probabilities = tensor(logits).softmax(0)
    nearest = min(float((probabilities - c).norm()) for c in torch.eye(len(logits)))
    assert float(losses.doubt(probabilities[None])) == pytest.approx(nearest, abs=1e-6)


def test_no_gradient_passes_through_y():
    assert not losses.doubt(tensor([[0.6, 0.4]], requires_grad=True)).requires_grad


def test_the_discriminators_targets_by_hand():
    assert losses.real_targets(Y_REAL, SETTINGS).tolist() == pytest.approx([1.0, 0.8])
    assert losses.fake_targets(Y_FAKE, SETTINGS).tolist() == pytest.approx([0.2, 0.1])


def test_the_discriminators_loss_by_hand():
    loss = losses.discriminator_loss(D_REAL, Y_REAL, D_FAKE, Y_FAKE, SETTINGS)
    assert float(loss) == pytest.approx((0.25 + 0.01) / 2 + (0.04 + 0.16) / 2)


def test_zero_coefficients_give_a_plain_least_squares_gan():
    plain = GantSettings(alpha=0, beta=0, mu=0)
    loss = losses.discriminator_loss(D_REAL, Y_REAL, D_FAKE, Y_FAKE, plain)
    assert float(loss) == pytest.approx((0.25 + 0.01) / 2 + (0 + 0.25) / 2)


@pytest.mark.parametrize(
    ("form", "expected"), [("non-saturating", (1 + 0.25) / 2), ("minimax", -(0.04 + 0.16) / 2)]
)
def test_the_generators_loss_by_hand(form, expected):
    settings = SETTINGS.model_copy(update={"generator_loss": form})
    assert float(losses.generator_loss(D_FAKE, Y_FAKE, settings)) == pytest.approx(expected)


def test_coverage_pairs_each_real_image_with_the_nearest_of_its_own_class():
    real, fake = tensor([[0.0], [1.0], [0.2]]), tensor([[0.2], [5.0], [0.9]], requires_grad=True)
    loss = losses.coverage_loss(real, fake, tensor([0, 0, 1]))
    assert loss.item() == pytest.approx((0.04 + 0.64 + 0.49) / 3)
    loss.backward()
    assert fake.grad[:, 0].tolist() == pytest.approx([2 * (0.2 - 0.8) / 3, 0, 2 * 0.7 / 3])


def test_by_default_every_real_target_is_above_every_fake_one():
    defaults = GantSettings()
    assert losses.real_targets(tensor(1.0), defaults) > losses.fake_targets(tensor(0.0), defaults)


def test_the_sample_weights_and_the_steering_by_hand():
    assert losses.sample_weights(tensor([True, False]), SETTINGS).tolist() == [1, 0.125]
    steering = losses.steering_losses(torch.zeros(1, 4), tensor([2]), SETTINGS)
    assert steering.tolist() == pytest.approx([0.25 * math.log(4)])
