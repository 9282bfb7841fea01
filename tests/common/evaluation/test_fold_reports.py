import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch

from fedgant.common.evaluation.fold_reports import FoldReport, max_report_bytes
from fedgant.common.tensors.layout import UnusableError

METRICS = ("balanced-accuracy", "f1", "auroc", "auprc")


def report_on(images, classes, is_multi_label, metric, models=2):
    random = torch.Generator().manual_seed(0)
    shape, kinds = ((images, classes), 2) if is_multi_label else ((images,), classes)
    labels = torch.randint(kinds, shape, generator=random)
    logits = (torch.randn(images, classes, generator=random) for _ in range(models))
    return FoldReport.of(logits, labels, None, metric, 0)


def test_the_counts_are_those_by_hand():
    labels, given = torch.tensor([0, 0, 1, 1, 1, 2]), torch.tensor([0, 1, 1, 1, 0, 1])
    report = FoldReport.of([torch.eye(4)[given]], labels, None, "f1", 0)
    assert report.own.sum(0).tolist() == [2, 3, 1, 0]
    assert report.found.sum(1).tolist() == [[1, 2, 0, 0]]
    assert report.mistaken.sum(1).tolist() == [[1, 2, 0, 0]]


def test_only_a_metric_that_needs_scores_reveals_them():
    plain = report_on(50, 3, False, "balanced-accuracy")
    assert plain.mistaken is plain.grids is plain.histograms is None
    assert report_on(50, 3, False, "f1").histograms is None


def test_a_block_has_whole_groups_and_its_part_of_a_rare_class():
    groups = torch.arange(80).repeat(3)
    labels = (groups % 10 == 0).long()
    report = FoldReport.of([torch.zeros(240, 2)], labels, groups, "f1", 0)
    assert report.own.tolist() == [[27, 3]] * 8


def test_the_blocks_depend_on_the_seed_and_not_on_the_bundle():
    labels, (one, other) = torch.arange(90) % 3, torch.rand(2, 90, 3)

    def found(logits, seed):
        return FoldReport.of(logits, labels, None, "auroc", seed).found[-1].tolist()

    assert found([one], 0) == found([other, one], 0) != found([one], 1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize(("images", "classes"), [(0, 2), (1, 3), (3000, 2), (40, 1200)])
def test_a_report_makes_the_round_trip(images, classes, is_multi_label, metric):
    report = report_on(images, classes, is_multi_label, metric)
    content = report.encode()
    assert len(content) <= max_report_bytes(2, classes, is_multi_label, metric)
    decoded = FoldReport.decode(content, 2, classes, is_multi_label, metric)
    for name, counts in vars(report).items():
        assert np.array_equal(getattr(decoded, name), counts)


@pytest.mark.parametrize("metric", METRICS)
def test_logits_that_are_not_finite_give_a_usable_report(metric):
    nan, inf = torch.nan, torch.inf
    logits = torch.tensor([[nan, nan, nan], [inf, -inf, 0], [nan, 1, 0], [inf, inf, inf]])
    report = FoldReport.of([logits], torch.tensor([1, 0, 1, 2]), None, metric, 0)
    assert FoldReport.decode(report.encode(), 1, 3, False, metric).found.sum() == 2


def test_the_most_extreme_scores_lie_on_the_grid():
    logits = torch.tensor([[torch.inf, -torch.inf], [-torch.inf, torch.inf]])
    report = FoldReport.of([logits], torch.tensor([0, 1]), None, "auroc", 0)
    assert FoldReport.decode(report.encode(), 1, 2, False, "auroc").grids[0, 0, 0] == 0


@pytest.mark.parametrize("is_multi_label", [False, True])
@pytest.mark.parametrize("name", ["images", "own", "found", "mistaken", "histograms", "grids"])
def test_counts_that_contradict_one_another_are_refused(name, is_multi_label):
    metric = "f1" if name == "mistaken" else "auroc"
    report = report_on(60, 3, is_multi_label, metric)
    counts = getattr(report, name).astype(int)
    counts.flat[0] += 10**6
    with pytest.raises(UnusableError, match=r"do not add up|not on the grid"):
        FoldReport.decode(replace(report, **{name: counts}).encode(), 2, 3, is_multi_label, metric)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda content: b"", "length"),
        (lambda content: content[:-1], "length"),
        (lambda content: content + b"\0", "length"),
        (lambda content: zlib.compress(bytes(100_000)), "length"),
        (lambda content: report_on(60, 3, False, "f1", models=1).encode(), "length"),
        (lambda content: b"no stream", "not a deflated stream"),
        (lambda content: bytes(10_000), "10,000 bytes"),
    ],
)
def test_other_bytes_are_refused(spoil, reason):
    with pytest.raises(UnusableError, match=reason):
        FoldReport.decode(spoil(report_on(60, 3, False, "f1").encode()), 2, 3, False, "f1")
