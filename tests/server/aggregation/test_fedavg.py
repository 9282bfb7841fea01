import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

from fedgant.common.config.settings import FederationSettings
from fedgant.common.tensors.state_dicts import add, subtract
from fedgant.server.aggregation.aggregators import fedavg, fedavg_weights
from fedgant.server.aggregation.server_optimizer import ServerSgd

MODEL = {"weight": tensor([1.0, 2.0]), "variance": tensor([4.0]), "count": tensor(10)}
DEFAULT = FederationSettings()
DIFFS = [
    {"weight": tensor([4.0, 0.0]), "variance": tensor([-3.0]), "count": tensor(3)},
    {"weight": tensor([0.0, -8.0]), "variance": tensor([-1.0]), "count": tensor(7)},
]


def averaged(model, *round_):
    return ServerSgd().apply(model, fedavg(model, *round_))


def aggregate(lambda_):
    weights = fedavg_weights(
        {"a": 30, "b": 10, "idle": 50}, ["a", "b"], FederationSettings(**{"lambda": lambda_})
    )
    return {name: t.tolist() for name, t in averaged(MODEL, DIFFS, weights, {"weight"}).items()}


def test_by_sample_count():
    assert aggregate(None) == {"weight": [4.0, 0.0], "variance": [1.5], "count": 17}


def test_with_lambda():
    assert aggregate(0.25) == {"weight": [2.0, 0.0], "variance": [3.0], "count": 17}


def test_weights_above_one_in_all_are_scaled_down_for_buffers_only():
    assert aggregate(2.0) == {"weight": [9.0, -14.0], "variance": [2.0], "count": 17}


def test_a_count_is_capped_at_five_times_the_median():
    assert fedavg_weights({"a": 10, "b": 30, "liar": 10**9}, ["a", "liar"], DEFAULT) == [
        10 / 160,
        150 / 160,
    ]


def test_the_median_of_an_even_number_of_counts_is_the_mean_of_the_middle_two():
    assert fedavg_weights({"a": 990, "b": 10}, ["a", "b"], DEFAULT) == [0.99, 0.01]
    samples = {"a": 10, "b": 10, "c": 30, "liar": 10**9}
    assert fedavg_weights(samples, ["a", "liar"], DEFAULT) == [10 / 110, 100 / 110]


def test_small_steps_add_up_in_float32_and_the_dtype_is_kept():
    model = {"w": torch.zeros(1, dtype=torch.bfloat16)}
    result = averaged(model, [{"w": model["w"] + 1}] * 1024, [1 / 1024] * 1024, {"w"})["w"]
    assert (result.item(), result.dtype) == (1.0, torch.bfloat16)


def test_booleans_and_bytes_take_the_largest_value():
    model = {"mask": tensor([True, False]), "level": tensor([9, 9], dtype=torch.uint8)}
    locals_ = [
        {"mask": tensor([False, False]), "level": tensor([1, 200], dtype=torch.uint8)},
        {"mask": tensor([False, True]), "level": tensor([2, 0], dtype=torch.uint8)},
    ]
    diffs = [subtract(local, model) for local in locals_]
    result = averaged(model, diffs, [0.5, 0.5], set())
    assert (result["mask"].tolist(), result["level"].tolist()) == ([False, True], [2, 200])
    assert add(model, diffs[0])["level"].tolist() == [1, 200]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.floats(0.01, 5))
def test_a_variance_stays_positive_under_any_lambda(variances, lambda_):
    model = {"variance": tensor(50.0)}
    diffs = [subtract({"variance": tensor(value)}, model) for value in variances]
    assert averaged(model, diffs, [lambda_] * len(diffs), set())["variance"] > 0


@given(st.lists(st.integers(8, 10**9), min_size=1, max_size=9))
def test_the_default_weights_add_up_to_one(counts):
    samples = {str(index): count for index, count in enumerate(counts)}
    assert sum(fedavg_weights(samples, list(samples), DEFAULT)) == pytest.approx(1)


def test_no_claim_outweighs_two_or_more_others():
    samples = {"a": 10, "b": 30, "liar": 10**9}
    assert fedavg_weights(samples, list(samples), DEFAULT) == [1 / 8, 3 / 8, 1 / 2]
    trusting = FederationSettings(max_weight=1)
    assert fedavg_weights(samples, list(samples), trusting) == [1 / 19, 3 / 19, 15 / 19]


@given(st.lists(st.integers(8, 10**9), min_size=3, max_size=9), st.floats(0.5, 1))
def test_no_weight_is_above_the_stated_one(counts, most):
    samples = {str(index): count for index, count in enumerate(counts)}
    weights = fedavg_weights(samples, list(samples), FederationSettings(max_weight=most))
    assert max(weights) <= most + 1e-12
