import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.data.images import Source
from fedgant.common.data.partitions import draw_pool, load_shard, split
from fedgant.common.errors import InputError
from fedgant.common.plan import Sharding

LABELS = np.arange(2000) % 10
GREY = Source(LABELS, lambda indices: np.full((len(indices), 1, 8, 8), 128, np.uint8))
NAMES = ["iid", "dirichlet", "volume", "classes", "label-noise", "feature-noise"]


def sharding(partition, shards):
    return Sharding(
        data="demo", train=None, limit=None, partition=partition, shards=shards, fingerprint=""
    )


def shards_of(partition, shards, seed=0):
    return split(LABELS, sharding(partition, shards), 10, seed)


@given(st.sampled_from(NAMES), st.integers(1, 8), st.integers(0, 1000))
def test_every_image_goes_to_exactly_one_shard(name, count, seed):
    shards = shards_of(name, count, seed)
    assert len(shards) == count
    assert sorted(np.concatenate(shards)) == list(range(2000))
    assert all(map(np.array_equal, shards, shards_of(name, count, seed)))
    assert count == 1 or not np.array_equal(shards[0], shards_of(name, count, seed + 1)[0])


def test_unshuffled_shards_are_equal_and_contiguous():
    shards = shards_of({"name": "iid", "shuffle": False}, 4)
    assert [list(shard) for shard in shards] == [
        list(range(n, n + 500)) for n in range(0, 2000, 500)
    ]


def test_volume_falls_geometrically():
    assert list(map(len, shards_of({"name": "volume", "spread": 27}, 4))) == [1350, 450, 150, 50]


def test_classes_fall_evenly():
    assert [len(set(LABELS[shard])) for shard in shards_of("classes", 5)] == [10, 8, 6, 4, 2]


def test_a_smaller_alpha_is_more_skewed():
    def top_class_part(alpha):
        shards = shards_of({"name": "dirichlet", "alpha": alpha}, 5)
        return np.mean([np.bincount(LABELS[shard]).max() / len(shard) for shard in shards])

    assert top_class_part(1000) < 0.12 < 0.3 < top_class_part(0.1)


def test_label_noise_rises_from_none():
    plan = sharding({"name": "label-noise", "noise": 0.6}, 4)
    wrong = [
        int((load_shard(GREY, plan, n, 10, 0)[0].y != torch.tensor(LABELS[shard])).sum())
        for n, shard in enumerate(split(LABELS, plan, 10, 0))
    ]
    assert wrong == [0, 100, 200, 300]


def test_feature_noise_rises_from_none():
    plan = sharding({"name": "feature-noise", "noise": 0.2}, 3)
    deviations = [float((load_shard(GREY, plan, n, 10, 0)[0].x / 127.5).std()) for n in range(3)]
    assert deviations == pytest.approx([0, 0.1, 0.2], abs=0.003)


@pytest.mark.parametrize("partition", ["iid", {"name": "dirichlet", "alpha": 0.001}])
def test_a_shard_that_is_too_small_is_refused(partition):
    with pytest.raises(InputError, match="each needs at least 8"):
        shards_of(partition, 300)


def test_a_limit_on_data_sorted_by_class_keeps_every_class():
    pool = draw_pool(Source(np.sort(LABELS), GREY.read), "custom", 200, seed=0)
    assert (len(pool), len(set(pool.labels))) == (200, 10)
