import math
import random

import pytest
from opacus.accountants import PRVAccountant, RDPAccountant

from fedgant.common.config.settings import Settings
from fedgant.common.privacy.budget import Budget, cost_of, epsilon_of, recompute
from support.states import plan_for


def budget_of(epsilon=3, delta=1e-5):
    privacy = {"epsilon": epsilon, "delta": delta}
    return Budget.of(plan_for(Settings(privacy=privacy, scoring={"evidence": "none"})))


def test_costs_by_hand():
    assert cost_of(2, order=8, steps=3) == 3
    # At order 2, a sampled step costs log(1 + q^2 (e^(1 / sigma^2) - 1)).
    assert cost_of(1, 2, 0.1, steps=10) == pytest.approx(10 * math.log(1 + 0.01 * (math.e - 1)))
    assert epsilon_of(1, 2, 0.01) == pytest.approx(1 + math.log(0.5) - math.log(0.02))


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize("seed", range(8))
def test_the_figures_use_the_budget_and_opacus_finds_no_more(seed):
    draw = random.Random(seed)
    epsilon, delta = draw.choice([0.5, 1, 2, 3, 8, 50]), draw.choice([1e-7, 1e-5, 1e-3])
    evidence = draw.choice(["none", "private"])
    settings = Settings(
        privacy={"epsilon": epsilon, "delta": delta}, scoring={"evidence": evidence}
    )
    budget = Budget.of(plan_for(settings, retraining_folds=draw.choice([0, 1, 3])))
    spent = budget.spend(draw.choice([0.001, 0.05, 1]), draw.choice([1, 300, 20_000]), True)
    assert 0.99 * epsilon < spent.epsilon == recompute(spent) <= epsilon
    accountant, training = RDPAccountant(), (spent.noise_multiplier, spent.sample_rate, spent.steps)
    for history in (
        [training, *((noise, 1, 1) for noise in spent.other_noise.values())],
        [(noise, 1, 1) for noise in spent.held_out_noise.values()],
    ):
        accountant.history = history
        assert accountant.get_epsilon(delta) <= spent.epsilon + 1e-9


@pytest.mark.filterwarnings("ignore:Optimal order")
def test_another_kind_of_accountant_agrees():
    spent, accountant = budget_of().spend(0.05, 200, False), PRVAccountant()
    accountant.history = [(spent.noise_multiplier, 0.05, 200)]
    assert 2.5 < accountant.get_epsilon(1e-5, eps_error=0.05) < 3


def test_a_higher_delta_does_not_get_round_a_limit_on_epsilon():
    assert budget_of(3, 1e-5).usual_epsilon == pytest.approx(3)
    assert budget_of(3, 1e-7).usual_epsilon == pytest.approx(3)
    assert budget_of(3, 1e-2).usual_epsilon > 4


@pytest.mark.parametrize("epsilon", [0.05, 1e6])
@pytest.mark.parametrize("delta", [1e-12, 0.01])
def test_the_ends_of_the_settings_have_a_budget(epsilon, delta):
    assert 0 < budget_of(epsilon, delta).spend(0.5, 10, True).epsilon <= epsilon
