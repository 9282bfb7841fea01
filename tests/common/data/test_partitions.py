from dataclasses import replace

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
NAMES = [
    "iid",
    "dirichlet",
    "capped-dirichlet",
    "volume",
    "classes",
    "label-noise",
    "feature-noise",
]


def sharding(partition, shards, whole_groups=False):
    return Sharding(
        data="demo",
        train=None,
        limit=None,
        partition=partition,
        shards=shards,
        fingerprint="",
        whole_groups=whole_groups,
    )


def shards_of(partition, shards, seed=0):
    return split(GREY, sharding(partition, shards), 10, seed)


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


def test_a_capped_shard_gets_no_more_classes_once_it_has_its_equal_part():
    def given_when_full(name):
        shards = [shard for seed in range(10) for shard in shards_of(name, 5, seed)]
        counts = np.array([np.bincount(LABELS[shard], minlength=10) for shard in shards])
        # An equal part is 400, and each class's cut may round by one image.
        return counts[:, 1:][counts.cumsum(1)[:, :-1] >= 410].sum()

    assert given_when_full("capped-dirichlet") == 0 < given_when_full("dirichlet")


@pytest.mark.parametrize("name", ["dirichlet", "capped-dirichlet"])
@pytest.mark.parametrize("alpha", [0.002, 1e-9])
def test_a_tiny_alpha_loses_no_class(name, alpha):
    for seed in range(20):
        assert sum(map(len, shards_of({"name": name, "alpha": alpha}, 2, seed))) == 2000


def test_label_noise_rises_from_none():
    plan = sharding({"name": "label-noise", "noise": 0.6}, 4)
    wrong = [
        int((load_shard(GREY, plan, n, 10, 0)[0].y != torch.tensor(LABELS[shard])).sum())
        for n, shard in enumerate(split(GREY, plan, 10, 0))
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


PATIENTS = np.random.default_rng(0).integers(40, size=2000) * 7919 + LABELS
NUMBERED = Source(LABELS, lambda rows: rows, groups=PATIENTS)
FINDINGS = (np.random.default_rng(1).random((2000, 10)) < 0.1).astype(np.int64)


@pytest.mark.parametrize(
    ("name", "size", "checksum"),
    [
        ("iid", 333, 53684498),
        ("dirichlet", 202, 19273189),
        ("volume", 223, 23516933),
        ("classes", 302, 44673452),
    ],
)
def test_without_whole_groups_a_shard_is_the_one_that_earlier_releases_cut(name, size, checksum):
    pool = draw_pool(NUMBERED, "custom", 1001, 0)
    rows = pool.read(split(pool, sharding(name, 3), 10, 0)[1])
    assert (len(rows), rows @ np.arange(len(rows))) == (size, checksum)


@given(st.sampled_from(NAMES), st.sampled_from([None, 900]), st.booleans(), st.integers(0, 1000))
def test_a_group_goes_whole_to_one_shard_or_to_none(name, limit, is_multi_label, seed):
    source = (
        replace(NUMBERED, labels=FINDINGS) if is_multi_label and name != "classes" else NUMBERED
    )
    pool = draw_pool(source, "custom", limit, seed, whole_groups=True)
    shards = [pool.read(shard) for shard in split(pool, sharding(name, 4, True), 10, seed)]
    used = np.concatenate(shards)
    assert (limit or 2000) - 2 <= len(set(used)) == len(used) <= (limit or 2000)
    for rows in shards:
        assert sorted(rows) == np.flatnonzero(np.isin(PATIENTS, PATIENTS[rows])).tolist()


def test_shards_of_whole_groups_keep_their_proportions():
    shards = split(NUMBERED, sharding({"name": "volume", "spread": 27}, 4, True), 10, 0)
    assert list(map(len, shards)) == pytest.approx([1350, 450, 150, 50], abs=8)


def test_a_group_counts_as_its_rarest_class():
    # Each of the first 20 patients has one image of the rare class among nine others.
    labels = ((np.arange(2000) < 200) & (np.arange(2000) % 10 == 5)).astype(np.int64)
    source = Source(labels, GREY.read, groups=np.arange(2000) // 10)
    partition = {"name": "classes", "most": 1, "fewest": 1}
    assert split(source, sharding(partition, 2, True), 2, 0)[1].tolist() == list(range(200))


def test_a_limit_below_every_group_is_refused():
    with pytest.raises(InputError, match="the smallest has 200 images"):
        draw_pool(replace(GREY, groups=LABELS), "custom", 100, 0, whole_groups=True)


def test_multi_label_data_takes_label_noise_and_refuses_the_classes_partition():
    source, plan = replace(GREY, labels=FINDINGS), sharding("label-noise", 2)
    changed = (
        load_shard(source, plan, 1, 10, 0)[0].y.numpy() != FINDINGS[split(source, plan, 10, 0)[1]]
    )
    assert np.bincount(changed.sum(1)).tolist() == [400, 600]
    with pytest.raises(InputError, match="needs one label an image"):
        split(source, sharding("classes", 2), 10, 0)


@pytest.mark.parametrize("name", ["label-noise", "feature-noise"])
def test_noise_keeps_the_groups(name):
    source = replace(GREY, groups=PATIENTS)
    training, held_out = load_shard(source, sharding(name, 2, True), 1, 10, 0, holdout=0.2)
    assert set(training.groups.tolist()).isdisjoint(held_out.groups.tolist())
