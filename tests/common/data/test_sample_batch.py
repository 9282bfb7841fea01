import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.data.groups import groups_by_class
from fedgant.common.data.images import Images
from fedgant.common.data.sample_batch import by_label_mix, choose_batch, warn_of_too_few_groups
from support.logs import collecting


def images(labels, groups=None):
    """Each image is its own row number, in two pixels."""
    rows = np.arange(len(labels))
    x = np.stack([rows // 250, rows % 250, np.full_like(rows, 255)], 1).astype(np.uint8)
    return Images.of(x, np.array(labels, np.int64), None if groups is None else np.array(groups))


def checksum(rows):
    return int(rows @ torch.arange(len(rows)))


def test_balanced_data_without_groups_has_the_batch_of_earlier_releases():
    for groups in (None, np.arange(400)):
        batch, rest = choose_batch(images(np.arange(400) % 4, groups), 50, 7)
        assert (checksum(batch), checksum(rest)) == (242315, 11849262)
    assert checksum(by_label_mix(images(np.arange(400) < 20), 7)[:50]) == 242719


@pytest.mark.parametrize(("rare", "shared"), [(1, 1), (20, 6), (60, 12), (160, 20)])
def test_a_rare_class_gets_half_an_equal_part_but_gives_at_most_a_third(rare, shared):
    data = images(np.arange(400) < rare)
    batch, rest = choose_batch(data, 50, 0)
    assert data.select(batch).histogram(2) == [50 - shared, shared]
    assert sorted([*batch.tolist(), *rest.tolist()]) == list(range(400))


@pytest.mark.parametrize(("positives", "shared"), [(1, 0), (2, 1), (4, 1), (6, 2), (12, 4)])
def test_the_batch_covers_many_patients_and_leaves_most_positive_ones(positives, shared):
    patients = np.arange(400) // 4
    data = images(patients < positives, patients)
    batch, rest = choose_batch(data, 50, 0)
    assert len(set(batch.tolist())) == 50
    assert groups_by_class(data.select(batch), 2) == [25 - shared, shared]
    assert groups_by_class(data.select(rest), 2) == [75 - positives + shared, positives - shared]


@given(st.integers(0, 10_000), st.integers(2, 60), st.integers(1, 30), st.integers(2, 6))
def test_no_shared_group_is_auditioned_on_or_else_there_is_a_warning(seed, groups, most, classes):
    random = np.random.default_rng(seed)
    owner = np.repeat(np.arange(groups), random.integers(4, 4 + most, groups))
    labels = random.choice(classes, groups, p=random.dirichlet(np.ones(classes)))[owner]
    data = images(np.where(random.random(len(owner)) < 0.1, 0, labels), owner)
    data.x[-1] = data.x[0]
    count = min(64, len(data) // 8)
    with collecting([]) as warnings:
        warn_of_too_few_groups(data, count, "north")
    batch, rest = choose_batch(data, count, seed)
    assert len(set(batch.tolist())) == count
    if warnings:
        assert groups < 15
        return
    assert set(owner[batch.numpy()]).isdisjoint(owner[rest.numpy()])
    assert (0 in rest) == (len(data) - 1 in rest)
    assert 2 * len(rest) >= len(data) - count
    left = np.array(groups_by_class(data.select(rest), classes))
    # The copy makes two groups one.
    assert (2 * left >= np.array(groups_by_class(data, classes)) - 1).all()


@pytest.mark.parametrize(
    "groups",
    [[0] * 80, [0] * 40 + [1] * 40, [*range(1, 5), *[0] * 76], [0] * 40 + [1, 2] * 20],
    ids=["one patient", "case and control", "uneven", "control and two arms"],
)
def test_too_few_groups_are_split_image_by_image_with_a_warning(groups, logged):
    data, plain = images(np.arange(80) // 40, groups), images(np.arange(80) // 40)
    for one in (data, plain):
        one.x[60:] = one.x[40:60]
    warn_of_too_few_groups(data, 10, "north")
    assert "the 80 training images of north are in" in logged[0]
    assert all(map(torch.equal, choose_batch(data, 10, 0), choose_batch(plain, 10, 0)))


def test_sites_whose_groups_cannot_cover_every_class_do_not_all_skip_the_same():
    data = images(np.arange(120) // 6, np.arange(120) // 3)
    shared = {int(label) for seed in range(12) for label in data.y[choose_batch(data, 5, seed)[0]]}
    assert len(shared) > 15
