import numpy as np
import pytest
import torch

from benchmarks.evaluation import coverage
from fedgant.common.evaluation.gain import gain_interval
from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import Sums
from support.answers import made_up, pooled

Z_SQUARED = 1.959964**2


def width(interval):
    return interval[1] - interval[0]


@pytest.mark.parametrize(("images_each", "patients"), [(1, 6), (2, 3), (6, 1)])
def test_none_found_of_six_counts_each_patient_once(images_each, patients):
    labels = (torch.arange(60) < 6).long()
    logits = torch.stack([torch.zeros(60), labels - 2.0], 1)
    found = metrics_of(Sums.of(logits, labels, torch.arange(60) // images_each))
    assert found.recall_intervals[1] == pytest.approx((0, Z_SQUARED / (patients + Z_SQUARED)))
    assert found.precision_intervals[1] is None
    assert found.auroc == found.auprc == 1
    assert all(width(interval) > 0.1 for interval in found.intervals.values())


def test_without_groups_a_proportion_has_wilsons_interval():
    right = torch.arange(263) < 81
    found = metrics_of(Sums.of(torch.eye(2)[right.long()], torch.ones(263).long()))
    assert found.intervals["accuracy"] == pytest.approx((0.2553, 0.3662), abs=1e-4)


@pytest.mark.parametrize(("classes", "is_multi_label"), [(2, False), (3, False), (3, True)])
def test_copies_within_a_group_narrow_no_interval(classes, is_multi_label):
    logits, labels, _ = made_up(300, classes, is_multi_label=is_multi_label)
    once, rows = torch.arange(300), torch.arange(300).repeat(5)
    plain = metrics_of(pooled(logits, labels, once))
    grouped = metrics_of(pooled(logits[rows], labels[rows], rows))
    ungrouped = metrics_of(pooled(logits[rows], labels[rows], torch.arange(1500)))
    for name, interval in plain.intervals.items():
        assert 0.98 < width(grouped.intervals[name]) / width(interval) < 1.2
        assert width(ungrouped.intervals[name]) / width(interval) < 0.55


@pytest.mark.parametrize("metric", coverage.METRICS)
def test_a_gain_is_surer_where_the_models_fail_alike(metric):
    alone, labels, groups = made_up(900, 2)
    signal = torch.nn.functional.one_hot(labels)
    unrelated = 1.8 * signal + torch.randn(900, 2, generator=torch.Generator().manual_seed(5))
    paired = gain_interval(alone + 0.3 * signal, alone, labels, groups, metric)
    assert 0 < paired[0] < paired[1] < 0.1
    assert width(paired) < 0.6 * width(gain_interval(unrelated, alone, labels, groups, metric))
    same = gain_interval(alone, alone, labels, groups, metric)
    assert same[0] < 0 < same[1]


def test_a_gain_that_the_labels_cannot_define():
    logits, labels, groups = made_up(30, 2, present=1)
    assert gain_interval(logits, -logits, labels, groups, "auroc") is None


@pytest.mark.parametrize("with_gain", [False, True])
def test_they_hold_the_truth_with_few_patients_whose_images_are_alike(with_gain, monkeypatch):
    monkeypatch.setattr(coverage, "TRUTH_IMAGES", 100_000)
    case = coverage.Case(120, likeness=0.95, images=6)
    results = coverage.measure(case, 30 if with_gain else 100, np.random.default_rng(2), with_gain)
    assert all(covered >= 0.9 and breadth < 3 for covered, breadth in results.values())
