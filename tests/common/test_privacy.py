import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.data.images import Images
from fedgant.common.plan import ImageSpec
from fedgant.common.privacy.gaussian import DELTA, delta_of, noise_deviation, secret_noise
from fedgant.common.privacy.summary import (
    COUNT_WEIGHT,
    SENSITIVITY,
    Features,
    Summary,
    deviation,
    exact_table,
    summarise,
)

SPEC = ImageSpec(classes=tuple("abcdefghij"), shape=(3, 16, 16))


@pytest.mark.parametrize("epsilon", [0.1, 1, 2, 8])
def test_the_noise_is_just_enough_by_numerical_integration(epsilon):
    sigma = noise_deviation(epsilon, sensitivity=1)
    x = torch.linspace(-12 * sigma, 12 * sigma, 400_001, dtype=torch.float64)
    with_it, without = (torch.distributions.Normal(m, sigma).log_prob(x).exp() for m in (1, 0))
    excess = (with_it - math.exp(epsilon) * without).clamp_min(0)
    assert float(torch.trapezoid(excess, x)) == pytest.approx(DELTA, rel=1e-3)


@given(st.floats(1e-9, 1e6))
def test_any_epsilon_gets_enough_noise(epsilon):
    assert delta_of(epsilon, noise_deviation(epsilon, sensitivity=1)) <= DELTA


@given(
    st.tuples(st.sampled_from([1, 3]), st.integers(4, 40), st.integers(4, 40)),
    st.sampled_from([1, 2, 4, 40]),
    st.integers(0, 20),
    st.integers(0, 999),
)
def test_one_image_moves_the_sums_and_counts_by_at_most_the_sensitivity(
    shape, blocks, others, seed
):
    spec, generator = SPEC.model_copy(update={"shape": shape}), torch.Generator().manual_seed(seed)
    # Black and white blocks have the most contrast that an image can.
    coarse = torch.randint(2, (others + 1, shape[0], blocks, blocks), generator=generator).float()
    x = (255 * torch.nn.functional.interpolate(coarse, shape[1:])).to(torch.uint8)
    data = Images(x, torch.randint(10, (others + 1,), generator=generator))
    change = exact_table(data, spec) - exact_table(data.select(torch.arange(others)), spec)
    assert COUNT_WEIGHT <= float(change.norm()) <= SENSITIVITY + 1e-9


def test_an_image_of_full_contrast_reaches_the_sensitivity():
    x = torch.zeros(1, *SPEC.shape, dtype=torch.uint8)
    x[..., 8:] = 255
    assert float(exact_table(Images(x, torch.tensor([0])), SPEC).norm()) == pytest.approx(
        SENSITIVITY
    )


def test_no_seed_decides_the_noise():
    def seeded():
        torch.manual_seed(0)
        random.seed(0)
        return secret_noise([100_000])

    first, second = seeded(), seeded()
    # Each bound is more than six standard errors wide.
    assert abs(float((first * second).mean())) < 0.02
    assert (float(first.mean()), float(first.std())) == pytest.approx((0, 1), abs=0.02)
    assert float((first.abs() > 1.96).double().mean()) == pytest.approx(0.05, abs=0.005)


def test_the_sums_and_the_counts_both_get_the_noise():
    spec = SPEC.model_copy(update={"classes": tuple(map(str, range(2000))), "shape": (1, 4, 4)})
    summary = summarise(Images(torch.zeros(1, 1, 4, 4).byte(), torch.tensor([0])), spec, 2)
    assert deviation(2) == pytest.approx(1.9938 * 1.25**0.5, rel=1e-4)
    assert float(summary.sums.std()) == pytest.approx(deviation(2), rel=0.03)
    assert float(summary.counts.std()) == pytest.approx(2 * deviation(2), rel=0.1)


def test_the_histogram_leaves_out_what_may_be_noise_and_is_never_empty():
    assert Summary(torch.zeros(0), torch.tensor([40.4, 8, -3])).histogram(2) == (40, 0, 0)
    tiny = Summary(torch.zeros(0), torch.tensor([-2.0, -1]))
    assert (tiny.histogram(2), tiny.samples) == ((0, 1), 8)


def test_the_features_of_a_small_soft_image_give_it_back():
    features = Features((3, 8, 5))
    pixels = torch.rand(2, 3, 8, 5, generator=torch.Generator().manual_seed(0)) - 0.5
    torch.testing.assert_close(features.to_pixels(features.of(pixels)), pixels)
