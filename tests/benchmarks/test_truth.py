"""The benchmark's own arithmetic, which its figures rest on."""

import numpy as np
import pytest
import torch

from benchmarks.scores import simulation
from benchmarks.scores.cheats import DisguisedReplay, LastStepPlusNoise
from benchmarks.scores.data_sets import small_cnn
from benchmarks.scores.fairness import rank_correlation
from benchmarks.scores.gaming import CHEATS
from benchmarks.scores.members import Member
from benchmarks.scores.retraining import retrain
from benchmarks.scores.truth import misallocation, shapley
from fedgant.common.data.builtin import open_builtin


@pytest.fixture
def run_of(monkeypatch, tmp_path):
    monkeypatch.setattr(simulation, "CACHE", tmp_path)
    source, spec = open_builtin("demo", "train", None)

    def run_of(kinds, rounds):
        data = [source.select(np.arange(100 * k, 110 * k + 50)).load() for k in range(len(kinds))]
        members = [
            kind(k, images) for k, (kind, images) in enumerate(zip(kinds, data, strict=True))
        ]
        changes = {"federation": {"rounds": rounds}, "audition": {"epochs": 2}}
        return simulation.Run("test", small_cnn(spec, 7), members, 7, **changes)

    return run_of


def test_shapley_values_and_the_measures_by_hand():
    assert shapley([0, 1, 2, 7]).tolist() == [3, 4]
    assert misallocation([3, 1, -5], [1, 1, 2]) == pytest.approx(0.5)
    assert rank_correlation([1, 2, 3, 4], [1, 3, 2, 4]) == pytest.approx(0.8)


def test_retraining_all_coalitions_at_once_is_the_products_fedavg(run_of):
    run = run_of([Member] * 3, rounds=2)
    data, fresh = [member.data for member in run.members], small_cnn(run.plan.images, 7)
    retrained = retrain(fresh, data, [True] * 3, rounds=2, seed=7)
    torch.testing.assert_close(retrained[0b111], run.load(run.state.model), atol=1e-4, rtol=0)


def test_the_coordinator_credits_training_and_not_its_imitations(run_of):
    run = run_of([Member, DisguisedReplay, LastStepPlusNoise], rounds=12)
    credits = [(history.credit.credited, history.credit.faked) for history in run.histories]
    assert credits[0] == (12, 0)
    assert [history.credit.participation for history in run.histories[1:]] == [0, 0]


@pytest.mark.parametrize("cheat", CHEATS)
def test_each_cheat_plays_a_run_to_its_end(run_of, cheat):
    run = run_of([Member, Member, lambda _, data: CHEATS[cheat](data, data)[0]], rounds=2)
    assert [len(round_.diffs) for round_ in run.state.rounds] == [3, 3]
