"""Masked whole numbers, and the mean that comes out of their sum."""

import math

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.config.settings import FederationSettings
from fedgant.common.masking import rules
from fedgant.common.masking.fixed_point import Figures, FixedPoint
from fedgant.common.masking.streams import Mask, apply_masks
from fedgant.common.tensors.layout import UnusableError
from fedgant.server.aggregation.aggregators import fedavg, fedavg_weights

FILLERS = [Mask(bytes([n] * 32), True) for n in range(100)]


def diff_of(weight, variance, batches):
    return {
        "w": torch.tensor(weight),
        "none": torch.zeros(0),
        "bn.running_var": torch.tensor(variance),
        "bn.num_batches_tracked": torch.tensor(batches),
        "twice.num_batches_tracked": torch.tensor(2 * batches),
    }


POINT = FixedPoint(diff_of([0.0, 0.0], [0.0], 0), {"w", "none"})


def uploads_of(diffs, weights, figures=None):
    parts = zip(diffs, figures or [Figures()] * len(diffs), weights, FILLERS, strict=False)
    return [dict(POINT.masked(diff, given, w, [], filler)) for diff, given, w, filler in parts]


def test_a_mask_is_the_key_stream_of_aes_across_its_pieces():
    values, key = np.ones(100_000, np.int32), bytes(range(32))
    apply_masks(values, 7, [Mask(key, False)])
    blocks = b"".join((7 << 64 | n).to_bytes(16, "big") for n in range(25_000))
    stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(blocks)
    assert np.array_equal(values, 1 - np.frombuffer(stream, "<i4"))


def test_the_mean_by_hand_when_a_quarter_of_the_weight_has_dropped_out():
    diffs = [diff_of([3.0, -100.0], [6e9], 4), diff_of([-3.0, -100.0], [3e9], 9)]
    uploads = uploads_of(diffs, [0.5, 0.25], [Figures(3, None), Figures(6, 0.5)])
    assert uploads[0]["w"].tolist() == [3 << 23, -100 << 23]
    mean, figures = POINT.mean(uploads, 0.75, [])
    assert {name: tensor.tolist() for name, tensor in mean.items()} == {
        "w": [1, -100],
        "none": [],
        "bn.running_var": [5e9],
        "bn.num_batches_tracked": 9,
        "twice.num_batches_tracked": 18,
    }
    assert figures == Figures(4, 0.5)
    assert POINT.mean(uploads_of(diffs, [0.5, 0.5]), 1, [])[1] == Figures(None, None)


@given(st.integers(3, 100), st.integers(0, 2**32))
def test_the_mean_is_fedavgs(clients, seed):
    random = np.random.default_rng(seed)
    weights = random.dirichlet(np.ones(clients)).tolist()
    diffs = [
        diff_of(random.normal(size=2).tolist(), [random.uniform(-9, 9)], int(random.integers(9000)))
        for _ in weights
    ]
    mean, _ = POINT.mean(uploads_of(diffs, weights), 1, [])
    plain = fedavg(diffs[0], diffs, weights, {"w", "none"})
    torch.testing.assert_close(mean, plain, rtol=0, atol=4e-6)


@pytest.mark.parametrize(
    ("diff", "loss", "named"),
    [
        (diff_of([0.0, 100.1], [0.0], 1), 1, "w has changed by over 100"),
        (diff_of([math.nan, 0.0], [0.0], 1), 1, "w has"),
        (diff_of([0.0, 0.0], [-1e10], 1), 1, "bn.running_var has"),
        (diff_of([0.0, 0.0], [0.0], 1), math.nan, "the loss is nan"),
    ],
)
def test_a_value_that_does_not_fit_is_named(diff, loss, named):
    assert named in POINT.problem_with(diff, Figures(loss))
    assert not POINT.problem_with(diff_of([100.0, -100.0], [7e9], 1), Figures(50))


def test_a_mask_that_is_left_over_gives_no_mean():
    upload = POINT.masked(diff_of([0.0, 0.0], [0.0], 1), Figures(), 1, FILLERS[1:3], FILLERS[0])
    with pytest.raises(UnusableError, match="do not cancel"):
        POINT.mean([upload], 1, [FILLERS[1].inverse()])


@given(st.lists(st.integers(8, 10**6), min_size=3, max_size=9), st.randoms())
def test_capped_weights_are_accepted_and_hold_for_any_survivors(samples, random):
    weights = [count / sum(samples) for count in samples]
    threshold = rules.least_threshold(len(weights), 0)
    capped = [min(weight, rules.max_weight(weights, threshold)) for weight in weights]
    assert rules.problem_with(capped, samples, threshold, 0) is None
    assert (rules.problem_with(weights, samples, threshold, 0) is None) == (capped == weights)
    *_, third, _, heaviest = sorted(random.sample(capped, threshold))
    assert heaviest <= 50 * third


@given(
    st.lists(st.integers(8, 10**7), min_size=3, max_size=12),
    st.integers(0, 5),
    st.floats(0.5, 1),
    st.sampled_from([None, 0.3]),
)
def test_every_honest_roster_is_accepted(counts, absent, max_weight, lambda_):
    federation = FederationSettings.model_validate({"max_weight": max_weight, "lambda": lambda_})
    samples = {str(number): count for number, count in enumerate(counts)}
    members = max(len(counts) - absent, 3)
    weights = fedavg_weights(samples, [*samples][:members], federation)
    threshold = rules.least_threshold(members, 0)
    capped = [min(weight, rules.max_weight(weights, threshold)) for weight in weights]
    assert rules.problem_with(capped, counts[:members], threshold, 0) is None


@pytest.mark.parametrize("weights", [[2.01, 1, 1], [1, 1.01, 1], [1, 2, 2]])
def test_no_client_outweighs_another_by_more_than_its_images(weights):
    assert "numbers of images" in rules.problem_with(weights, [20, 10, 10], 3, 0)


def test_a_tensor_has_its_own_stream_whatever_else_the_form_has():
    def streams(*names):
        diff = {name: torch.zeros(8) for name in names}
        masked = FixedPoint(diff, {*diff}).masked(diff, Figures(), 1, FILLERS[1:2], FILLERS[0])
        return [masked[name].tolist() for name in names]

    first, second = streams("a", "b")
    assert streams("b") == [second] != [first]
