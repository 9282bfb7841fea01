"""A private client's report on a fold."""

import math

import numpy as np
import pytest
import torch

from fedgant.common.privacy.budget import Budget
from fedgant.common.privacy.noisy_counts import ROUNDING, Noisy
from fedgant.common.privacy.noisy_reports import (
    Bands,
    NoisyReport,
    noisy_leads,
    noisy_totals,
    report_deviation,
)
from fedgant.common.tensors.layout import UnusableError
from support.noise import private_plan, seed_noise


def test_classes_that_are_about_as_common_share_a_band():
    bands = Bands.of([1, 20, 0.5, 1.5, 2])
    assert bands.of_class.tolist() == [0, 2, 0, 0, 1]
    assert bands.weights == pytest.approx([2 / 3, 1, 1 / 3, 1, 1])
    assert Bands.of([1, 1, 1]).sizes.tolist() == [1, 1, 1]


def test_a_report_worked_out_by_hand(monkeypatch):
    seed_noise(monkeypatch, scale=0)
    labels, bands = torch.tensor([0] * 4 + [1] * 2 + [3]), Bands.of([1, 2, 2, 9])
    perfect, always_first = torch.eye(4)[labels], torch.eye(4)[[0] * 7]
    assert noisy_totals(labels, bands, 1).counts == (4, 1)
    assert noisy_leads([perfect, always_first], labels, bands, 1).counts == (4, 1, 0, -1)


@pytest.mark.parametrize("weights", [[1, 1, 1], [1e-6, 3, 1e6, 2, 2.5]])
def test_one_image_moves_a_folds_reports_by_all_of_their_budget_and_no_more(monkeypatch, weights):
    monkeypatch.setattr(Noisy, "of", lambda exact, deviation: exact.ravel() / deviation)
    plan = private_plan(scoring={"method": "retraining"})
    bands, deviation = Bands.of(weights), report_deviation(plan)
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(plan.fold_models, 20, len(weights), generator=random)
    logits[0, :5] = torch.nan
    labels = torch.arange(20) % len(weights)

    def sent(rows):
        leads = noisy_leads(logits[:, rows], labels[rows], bands, deviation)
        return np.append(leads, noisy_totals(labels[rows], bands, deviation))

    moves = [np.linalg.norm(sent(slice(None)) - sent(torch.arange(20) != k)) for k in range(20)]
    assert max(moves) == pytest.approx(1 / Budget.of(plan).held_out_noise["fold_reports"])


@pytest.mark.parametrize(
    ("leads", "deviation", "problem"),
    [((5, 5, 5), 2, "length"), ((5, 5), 50, "noise is not"), ((5, -45), 2, "do not add up")],
)
def test_an_impossible_report_is_refused(leads, deviation, problem):
    totals = Noisy(counts=(10, 10), deviation=math.hypot(2, ROUNDING))
    claimed = Noisy(counts=leads, deviation=math.hypot(deviation, ROUNDING))
    with pytest.raises(UnusableError, match=problem):
        NoisyReport.decode(
            NoisyReport(totals=totals, leads=claimed).encode(), 1, Bands.of([1, 1]), 2
        )
