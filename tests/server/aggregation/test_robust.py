import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import tensor

from fedgant.common.config.loader import load_settings
from fedgant.common.config.settings import FederationSettings
from fedgant.common.errors import InputError
from fedgant.server.aggregation import aggregators
from fedgant.server.aggregation.aggregators import dropped_at_each_end, trimmed_mean
from fedgant.server.aggregation.server_optimizer import ServerSgd


def aggregate(model, diffs, **federation):
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(len(diffs))]
        for diff, file in zip(diffs, files, strict=True):
            save_file(diff, file)
        dropped = dropped_at_each_end(len(diffs), FederationSettings(**federation))
        return ServerSgd().apply(model, trimmed_mean(model, files, dropped))


def moved(values, **federation):
    diffs = [{"w": tensor(float(value))} for value in values]
    return aggregate({"w": tensor(10.0)}, diffs, **federation)["w"].item()


def test_by_hand():
    assert moved([7, -100, 1, 2, 9], aggregator="median") == 12
    assert moved([8, 1, 2, 1000], aggregator="median") == 15
    assert moved([6, -100, 1, 2, 900], aggregator="trimmed-mean") == 13
    assert moved([1, 4], aggregator="trimmed-mean") == 12.5
    assert moved([3e38, 3e38], aggregator="median") == pytest.approx(3e38)


@pytest.mark.parametrize(
    ("diffs", "trim", "dropped"),
    [(1, 0.2, 0), (3, 0.01, 1), (10, 0.2, 2), (50, 0.14, 7), (4, 0.49, 1)],
)
def test_how_many_are_trimmed(diffs, trim, dropped):
    federation = FederationSettings(aggregator="trimmed_mean", trim=trim)
    assert dropped_at_each_end(diffs, federation) == dropped


def test_dtypes_are_kept_and_whole_numbers_take_the_lower_median():
    model = {"count": tensor(10), "mask": tensor([True]), "w": tensor([1.0]).bfloat16()}
    diffs = [
        {"count": tensor(count), "mask": tensor([flip]), "w": model["w"]}
        for count, flip in [(3, -1), (1 << 60, -1), (5, 0), (4, -1)]
    ]
    result = aggregate(model, diffs, aggregator="median")
    assert {name: t.tolist() for name, t in result.items()} == {
        "count": 14,
        "mask": [False],
        "w": [2],
    }
    assert [t.dtype for t in result.values()] == [t.dtype for t in model.values()]


def test_slices_give_numpys_median_in_any_order(monkeypatch):
    monkeypatch.setattr(aggregators, "_VALUES_AT_ONCE", 20)
    values = torch.randn(5, 3, 7, generator=torch.Generator().manual_seed(0))
    for ordered in (values, values.flip(0)):
        diffs = [{"w": diff.clone()} for diff in ordered]
        result = aggregate({"w": torch.zeros(3, 7)}, diffs, aggregator="median")["w"]
        assert np.array_equal(result, np.median(values, axis=0))


@given(
    st.lists(st.integers(-9, 9), min_size=2, max_size=7),
    st.floats(allow_nan=False, allow_infinity=False, width=32),
    st.sampled_from(["median", "trimmed-mean"]),
)
def test_one_diff_cannot_pull_the_step_outside_the_others(honest, wild, aggregator):
    assert min(honest) <= moved([*honest, wild], aggregator=aggregator) - 10 <= max(honest)


def test_lambda_does_not_go_with_a_robust_aggregator():
    with pytest.raises(InputError, match=r"set federation\.lambda to null"):
        load_settings(None, ["federation.aggregator=median", "federation.lambda=0.1"])
