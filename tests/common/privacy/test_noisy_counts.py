"""A private client's counts on its held-out images, and the figures that follow from them."""

import json
import math

import numpy as np
import pytest
import torch

from benchmarks.evaluation.coverage import Case
from benchmarks.evaluation.noisy_coverage import measure
from fedgant.common.evaluation.findings import notes_on_noise, warnings_about
from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.noisy_counts import ROUNDING, Noisy, NoisyCounts, noise_of_test
from fedgant.common.privacy.noisy_metrics import metrics_of
from fedgant.common.tensors.layout import UnusableError
from support.noise import private_plan, seed_noise


def counts_of(*answers, deviation=2.0, groups=None):
    """`answers` are each class's right and wrong ones, in turn."""
    groups = Noisy(counts=(groups or sum(answers),), deviation=deviation)
    return NoisyCounts(len(answers) // 2, False, Noisy(counts=answers, deviation=deviation), groups)


def warnings_of(counts):
    names = ("healthy", "tumour")
    return warnings_about(metrics_of(counts), names, is_multi_label=False, has_class_weights=False)


def test_counts_worked_out_by_hand(monkeypatch):
    seed_noise(monkeypatch, scale=0)
    logits = torch.tensor([[0, -7.0], [0, 0.3], [0, 0.3], [0, 2.0], [0, -0.1]])
    labels, groups = torch.tensor([0, 0, 1, 1, 1]), torch.tensor([5, 5, -1, -1, 9])
    counts = NoisyCounts.of(logits, labels, groups, 2, with_scores=True)
    assert (counts.answers.counts, counts.groups.counts) == ((1, 1, 2, 1), (4,))
    assert np.flatnonzero(counts.scores.counts).tolist() == [0, 9, 16 + 7, 16 + 9, 16 + 12]
    assert counts.answers.deviation == pytest.approx(math.hypot(2 / math.sqrt(0.5), ROUNDING))
    assert NoisyCounts.decode(counts.encode(), 2, False) == counts


@pytest.mark.parametrize(("classes", "is_multi_label"), [(2, False), (5, False), (4, True)])
def test_one_image_moves_a_test_by_all_of_its_budget_and_no_more(
    monkeypatch, classes, is_multi_label
):
    seed_noise(monkeypatch, scale=0)
    random = torch.Generator().manual_seed(classes)
    logits = 3 * torch.randn(30, classes, generator=random)
    logits[3], logits[4, 0] = torch.nan, torch.inf
    shape, most = ((30, classes), 2) if is_multi_label else ((30,), classes)
    labels, groups = torch.randint(most, shape, generator=random), torch.arange(30) ** 2 // 40

    def parts(rows):
        counts = NoisyCounts.of(logits[rows], labels[rows], groups[rows], 2, with_scores=True)
        return [one for one in (counts.answers, counts.groups, counts.scores) if one]

    costs = [
        sum(
            np.square(one.array - other.array).sum() / (one.deviation**2 - ROUNDING**2)
            for one, other in zip(parts(slice(None)), parts(torch.arange(30) != k), strict=True)
        )
        for k in range(30)
    ]
    assert max(costs) == pytest.approx(1 / 2**2)


def test_the_noise_is_as_large_as_it_says_and_new_each_time():
    first, second = (Noisy.of(np.zeros(5000), 7) for _ in range(2))
    assert first.array.std() == pytest.approx(first.deviation, rel=0.08)
    assert abs(np.corrcoef(first.array, second.array)[0, 1]) < 0.1


@pytest.mark.parametrize("evidence", ["none", "private"])
@pytest.mark.parametrize("keep", ["last", "best"])
def test_all_the_tests_of_a_plan_add_up_to_their_budget(evidence, keep):
    plan = private_plan(scoring={"evidence": evidence}, evaluation={"keep": keep})
    occasions = ["audition", *["round"] * plan.rounds, "final"]
    noises = [noise for one in occasions if (noise := noise_of_test(plan, one))]
    assert len(noises) == 1 + (evidence == "private") + plan.rounds * (keep == "best")
    allowed = Budget.of(plan).held_out_noise["tests"]
    assert sum(noise**-2 for noise in noises) == pytest.approx(allowed**-2)


def test_counts_are_pooled_before_they_are_clamped():
    pooled = metrics_of(counts_of(50, -4, 30, 10).merge(counts_of(40, 14, 30, 30)))
    assert (pooled.recall, pooled.confusion) == ((0.9, 0.6), ((90, 10), (40, 60)))
    assert (pooled.balanced_accuracy, pooled.f1) == pytest.approx((0.75, 120 / 170))
    assert pooled.noise == pytest.approx(math.sqrt(8))


def test_a_class_that_the_noise_swamps_has_no_figure_and_a_note():
    metrics = metrics_of(counts_of(500, 10, 6, -1))
    assert (metrics.recall[1], metrics.balanced_accuracy, metrics.confusion) == (None, None, None)
    assert (metrics.class_images, metrics.loss) == ((510, 0), None)
    assert metrics.accuracy == pytest.approx(506 / 515)
    notes = " ".join(notes_on_noise(metrics, ("healthy", "tumour"), "balanced-accuracy", False))
    assert "swamps the few held-out images of 'tumour'" in notes
    assert "swamps the pooled balanced-accuracy" in notes


def test_patients_with_several_images_widen_the_intervals():
    alone, grouped = (metrics_of(counts_of(400, 100, 400, 100, groups=n)) for n in (995, 200))
    assert (alone.groups, grouped.groups) == (1000, 200)
    assert np.ptp(grouped.intervals["accuracy"]) > 2.5 * np.ptp(alone.intervals["accuracy"])


def test_a_warning_needs_more_than_the_noise_could_do():
    assert warnings_of(counts_of(300, 2, 0, 20)) == ()
    no_better, not_found = warnings_of(counts_of(3000, 2, 0, 1000))
    assert "no better than always" in no_better
    assert "almost never finds 'tumour' (about 0 of 1,000" in not_found


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.4, 0.3, 0.3)])
def test_the_intervals_hold_the_truth_where_the_noise_is_most_of_the_error(monkeypatch, shares):
    seed_noise(monkeypatch)
    case = Case(1200, shares=shares, images=1)
    found = measure(case, 80, np.random.default_rng(0), epsilon=0.7, truth_images=30_000)
    for name in ("accuracy", "balanced-accuracy", "recall"):
        covered, reach, given = found[name]
        assert (covered >= 0.88, reach < 0.15, given) == (True, True, 1), name


@pytest.mark.parametrize(
    "change",
    [
        {"answers": {"counts": [1, 2, 3], "deviation": 2}},
        {"answers": {"counts": [1, 2, 3, 4.5], "deviation": 2}},
        {"answers": {"counts": [1, 2, 3, 10**40], "deviation": 2}},
        {"groups": {"counts": [1], "deviation": 0}},
        {"groups": {"counts": [1], "deviation": math.nan}},
        {"scores": {"counts": [], "deviation": 2}},
        {"loss": 0.3},
        {"padding": "x" * 5000},
    ],
)
def test_what_is_no_such_table_is_refused(change):
    sound = json.loads(counts_of(1, 2, 3, 4).encode())
    with pytest.raises(UnusableError):
        NoisyCounts.decode(json.dumps(sound | change).encode(), 2, False)
