"""Shares from noisy reports, on made-up games whose Shapley values are known."""

import numpy as np
import pytest

from benchmarks.scores.truth import as_shares, shapley
from fedgant.common.privacy.noisy_counts import Noisy
from fedgant.common.privacy.noisy_reports import Bands, NoisyReport
from fedgant.server.logic.coalitions import choose_coalitions
from fedgant.server.logic.members import members_of
from fedgant.server.scoring.retraining.estimate import Tested, value_by_retraining
from fedgant.server.scoring.retraining.noisy_game import hold_unlike_classes
from support.noise import seed_noise

NAMES, CLASSES = tuple("abcd"), ("bag", "sneaker", "trouser")
WORTHS = np.array([0.4, 0.3, 0.2, 0.0])


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    seed_noise(monkeypatch)


def worth(coalition, worths=WORTHS):
    inside = [coalition >> k & 1 for k in range(len(NAMES))]
    return 1 / 3 + (worths @ inside / sum(inside) ** 0.8 if coalition else 0)


def valued(held, deviation, wanted=0, worths=WORTHS, claim=None, absent=()):
    """`held` is sites x classes, for one fold. `claim` changes what the last site says."""
    held, bundles = np.broadcast_to(held, (4, 3)).astype(float), []
    for fold in range(3):
        coalitions, reports = choose_coalitions(4, wanted, True, 0, fold), {}
        for name, own in zip(NAMES, held, strict=True):
            rates = np.array([worth(coalition, worths) for coalition in coalitions])
            if claim and name == NAMES[-1]:
                rates = claim(np.array(coalitions), rates)
            leads = Noisy.of(np.outer(2 * rates - 1, own), deviation)
            if (name, fold) not in absent:
                reports[name] = NoisyReport(totals=Noisy.of(own, deviation), leads=leads)
        bundles.append(Tested(fold, coalitions, reports))
    members, bands = members_of(NAMES, {}), Bands.of([1, 1, 1])
    return value_by_retraining(members, bundles, "balanced-accuracy", CLASSES, 0, True, bands)


def shares(valuation):
    return np.array([value.share for value in valuation.values])


def codes(valuation):
    return {note.code for note in valuation.notes}


TRUTH = as_shares(shapley([worth(coalition) for coalition in range(16)]))


@pytest.mark.parametrize(("wanted", "within"), [("all", 0.005), (0, 0.03)])
def test_with_little_noise_the_shares_are_the_shapley_values(wanted, within):
    valuation = valued(10**6, 1, wanted)
    assert shares(valuation) == pytest.approx(TRUTH, abs=within)
    assert valuation.values[0].alone == pytest.approx(1 / 3 + 0.4, abs=1e-4)
    assert valuation.values[0].classes_alone is valuation.class_cases is None
    assert "shares-under-noise" in codes(valuation)


@pytest.mark.parametrize("held", [40, 150, [[400] * 3, [400] * 3, [30] * 3, [2] * 3]])
def test_the_intervals_hold_the_noise_and_no_honest_site_is_flagged(held):
    found = [valued(held, 10) for _ in range(30)]
    low, high = np.array([[value.interval for value in one.values] for one in found]).T
    assert ((low.T <= TRUTH) & (TRUTH <= high.T)).mean() > 0.9
    assert not any(one.flags for one in found)
    assert not {"own-tests-unconfirmed", "no-test-images", "too-few-testers"} & set().union(
        *map(codes, found)
    )


def test_noise_alone_is_not_paid_for():
    found = [valued(40, 10, worths=np.zeros(4)) for _ in range(30)]
    assert np.mean(["no-clear-gain" in codes(one) for one in found]) > 0.9
    assert np.mean([abs(shares(one) - 0.25).sum() / 2 for one in found]) < 0.05


def test_a_class_that_nobody_holds_does_not_appear_from_the_noise():
    for valuation in (valued([5000, 5000, 0], 10) for _ in range(10)):
        assert shares(valuation) == pytest.approx(TRUTH, abs=0.05)
        (note,) = (note for note in valuation.notes if note.code == "classes-swamped")
        assert note.parameters == {"classes": ["trouser"]}


def test_with_one_class_left_the_split_is_equal_and_says_so():
    valuation = valued([500, 1, 1], 10)
    assert [(value.share, value.interval) for value in valuation.values] == [(0.25, (0, 1))] * 4
    assert codes(valuation) == {"shares-swamped"}


def test_a_site_that_praises_its_own_model_is_still_caught():
    valuation = valued(400, 10, claim=lambda masks, rates: np.where(masks == 8, 1, 0 * rates))
    assert [flag.code for flag in valuation.flags["d"]] == ["tests-disagree"]
    assert shares(valuation)[3] < 0.05


def test_where_classes_are_counted_together_a_site_with_its_own_is_not_taken_for_a_liar():
    coalitions = choose_coalitions(3, 0, True, 0, 0)

    def report(site, images):
        # Each model knows the classes of its own members' sites, and no others.
        rates = [
            0.2 if not m else 0.9 / m.bit_count() if m >> site & 1 else 0.02 for m in coalitions
        ]
        leads = Noisy.of((2 * np.array(rates) - 1) * images, 3)
        return NoisyReport(totals=Noisy.of(np.array([images]), 3), leads=leads)

    sizes = {"a": 90.0, "b": 60.0, "c": 15.0}
    bundles = [
        Tested(fold, coalitions, {n: report(k, sizes[n]) for k, n in enumerate(sizes)})
        for fold in range(3)
    ]
    given = "balanced-accuracy", tuple("vwxyz"), 0, True, Bands.of([1] * 5)
    valuation = value_by_retraining(members_of(sizes, {}), bundles, *given)
    assert not valuation.flags
    assert shares(valuation).argmax() == 0


@pytest.mark.parametrize(
    ("histograms", "are_unlike"),
    [
        ([[68, 32, 0], [32, 68, 0]], False),
        ([[72, 28, 0], [28, 72, 0]], True),
        ([[900, 100], [90, 10]], False),
        ([[0, 0], [0, 0]], False),
        ([], False),
    ],
)
def test_when_classes_count_as_unlike(histograms, are_unlike):
    assert hold_unlike_classes(histograms) == are_unlike


def test_a_site_may_miss_a_fold():
    valuation = valued(5000, 10, absent=[("b", 1)])
    assert [flag.code for flag in valuation.flags["b"]] == ["tests-missed"]
    assert shares(valuation) == pytest.approx(TRUTH, abs=0.05)
