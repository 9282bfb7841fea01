import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgant.common.data import cache
from fedgant.common.data.groups import groups_by_class
from fedgant.common.data.holdout import hold_out, in_validation
from fedgant.common.data.images import Images, group_numbers
from fedgant.common.errors import InputError


def images(labels, patients=None, seed=0):
    x = np.random.default_rng(seed).integers(256, size=(len(labels), 1, 4, 4), dtype=np.uint8)
    groups = None if patients is None else group_numbers([str(name) for name in patients])
    return Images.of(x, np.array(labels, np.int64), groups)


def clinic(seed, patients=60, positives=4):
    """Each patient has one to five images, and some images of a positive one are negative."""
    random = np.random.default_rng(seed)
    owner = np.repeat(np.arange(patients), random.integers(1, 6, patients))
    is_first = np.r_[True, owner[1:] != owner[:-1]]
    return images((owner < positives) & (is_first | (random.random(len(owner)) < 0.7)), owner, seed)


@given(st.integers(0, 10_000), st.integers(2, 12), st.sampled_from([0.02, 0.2, 0.5]))
def test_patients_stay_whole_and_a_rare_class_is_on_both_sides(seed, positives, part):
    data = clinic(seed, positives=positives)
    held = hold_out(data, part, seed, "site")
    assert set(data.groups[held].tolist()).isdisjoint(data.groups[~held].tolist())
    assert set(data.y[held].tolist()) == set(data.y[~held].tolist()) == {0, 1}
    assert held.mean() == pytest.approx(part, abs=0.04)


def test_each_class_gives_its_part_and_a_class_with_one_group_gives_none():
    labels = np.repeat([0, 1, 2, 3], [100, 20, 2, 1])
    assert np.bincount(labels[hold_out(images(labels), 0.2, 0, "site")]).tolist() == [20, 4, 1]


@pytest.mark.parametrize("has_groups", [False, True])
def test_the_choice_depends_on_the_seed_and_not_on_the_order(has_groups):
    data = clinic(0) if has_groups else images(np.arange(100) % 3)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    held = hold_out(data, 0.2, 0, "site")
    assert np.array_equal(hold_out(data.select(order), 0.2, 0, "site"), held[order])
    assert not np.array_equal(hold_out(data, 0.2, 1, "site"), held)


def test_every_image_is_about_as_likely_to_be_held_out():
    data = images(np.arange(20) % 2)
    times = sum(hold_out(data, 0.3, seed, "site", by_row=True) for seed in range(400))
    assert 85 < times.min() <= times.max() < 155


@pytest.mark.parametrize("patients", [None, np.arange(80) // 2])
def test_copies_stay_on_one_side_even_under_two_patients(patients):
    data = images(np.arange(80) % 2, patients)
    data.x[40::2] = data.x[:40:2]
    held = hold_out(data, 0.3, 0, "site")
    assert held.any()
    assert np.array_equal(held[40::2], held[:40:2])


def test_a_blank_slice_does_not_make_all_patients_one():
    data = images(np.arange(80) // 40, np.arange(80) // 4)
    data.x[::4] = 0
    assert hold_out(data, 0.2, 0, "site").sum() == 16


def test_one_huge_patient_is_trained_on():
    data = images([1, *[0] * 199, 1, 1, 1, *[0] * 20], [0] * 200 + [1] * 3 + list(range(2, 22)))
    for seed in range(5):
        assert np.flatnonzero(hold_out(data, 0.2, seed, "site")).min() == 200


@given(st.integers(0, 10_000))
def test_multi_label_classes_are_on_both_sides(seed):
    y = np.random.default_rng(seed).random((300, 4)) < [0.4, 0.1, 0, 0]
    y[[0, 30], 2] = y[60, 3] = True
    data = images(y, np.arange(300) // 3)
    held = hold_out(data, 0.2, seed, "site")
    assert y[held].any(0).tolist() == [True, True, True, False]
    assert y[~held].any(0).all()
    assert held.mean() == pytest.approx(0.2, abs=0.05)


def test_enough_images_are_left_to_train_on():
    assert hold_out(images(np.arange(10) % 2), 0.5, 0, "site").sum() == 2


@pytest.mark.parametrize(
    ("labels", "patients", "cause"),
    [
        (np.arange(30) % 2, ["secret"] * 30, "its 30 images are all of one patient"),
        (np.arange(8) % 2, None, "it has 8 images, and must train on every class and on at least"),
        (np.arange(30) % 2, np.arange(30) % 2, "it has 30 images in 2 groups"),
    ],
)
def test_data_that_cannot_be_split_is_refused(labels, patients, cause):
    with pytest.raises(InputError, match=f"any of north: {cause}"):
        hold_out(images(labels, patients), 0.2, 0, "north")


def test_validation_patients_and_copies_are_left_out_of_training(logged):
    training = images([0] * 20, [*np.arange(18) // 2, "", ""])
    validation = images([0] * 3, [1, 77, ""], seed=1)
    validation.x[1] = training.x[8]
    assert np.flatnonzero(in_validation(training, validation, "a", "b")).tolist() == [2, 3, 8, 9]
    assert "4 of the 20 training images of a are in its validation data, b" in logged[0]


def test_validation_data_that_is_the_training_data_is_refused():
    with pytest.raises(InputError, match="20 of the 20 training images"):
        in_validation(images([0] * 20), images([0] * 20), "a", "b")


def test_groups_on_one_side_only_are_warned_of(logged):
    assert not in_validation(clinic(0), images([0, 1], seed=1), "a", "b").any()
    assert "would go unnoticed" in logged[0]


def test_a_large_part_is_mapped_and_not_held(monkeypatch):
    monkeypatch.setattr(cache, "LARGE_BYTES", 100)
    data = clinic(0)
    wanted = np.arange(len(data)) % 3 > 0
    part = data.part(wanted)
    assert all(map(torch.equal, vars(part).values(), vars(data.select(wanted)).values()))
    assert cache.folder().exists()


def test_groups_are_counted_in_each_class_that_they_have():
    assert groups_by_class(images([0, 0, 1, 0, 0], "aaabb"), 3) == [2, 1, 0]
    assert groups_by_class(images([[1, 1], [1, 0], [0, 0], [1, 0]], "aabc"), 2) == [2, 1]
