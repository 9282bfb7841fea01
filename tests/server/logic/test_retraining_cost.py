from dataclasses import replace

import pytest

from fedgant.common.config.settings import Settings
from fedgant.server.logic.retraining_cost import ModelSize, RetrainingCost, retraining_cost

SIZE = ModelSize(stored=1000, pulled=100, diff=10, report=1, in_a_bundle=64, is_cheap=False)


def cost(size=SIZE, side_by_side=1, clients=3, **scoring):
    settings = Settings(
        federation={"clients": clients, "rounds": 4},
        scoring={"method": "retraining", "evidence": "none", "folds": 2} | scoring,
    )
    return retraining_cost(settings, size, side_by_side)


def test_three_clients_by_hand():
    """A fold has 8 models, 4 of them of several clients, and each client is in 3 of those."""
    sent_and_kept = 2 * 10 + 16 * 1
    assert cost() == RetrainingCost(
        models=14,
        rounds=pytest.approx(2 * (4 + 1 + 3 * 3) + 8 / 3 / 2),
        bytes_up=sent_and_kept + 2 * 4 * 3 * 10,
        bytes_down=(2 * 4 * 3 + 16) * 100,
        bytes_on_disk=3 * sent_and_kept + 2 * 8 * 1000 + 9 * 10,
    )


def test_with_auditions_the_coordinator_keeps_every_model():
    assert cost(evidence="samples").bytes_on_disk - cost().bytes_on_disk == 16 * 1000


def test_a_client_waits_for_the_others_bundles_and_saves_time_side_by_side():
    assert cost(replace(SIZE, in_a_bundle=1)).rounds == pytest.approx(2 * (4 + 4 * 4) + 8 / 6)
    assert cost(side_by_side=16).rounds == pytest.approx(2 * (4 + 4) + 8 / 6 / 16)


def test_an_owners_clients_are_one_member_and_train_its_model_together():
    owned = cost(owners={"trust": ["east", "west"]})
    assert (owned.models, owned.bytes_down) == (6, (2 * 4 * 2 + 8) * 100)


def test_one_client_only_trains_alone():
    assert cost(clients=1).bytes_up == 2 * 10 + 4


def test_a_private_client_trains_only_alone():
    """Its 3 solo models have 2 rounds each, on two thirds of its images. A fold has 5 models."""
    settings = Settings(
        federation={"clients": 3, "rounds": 4},
        privacy={"epsilon": 3},
        scoring={"method": "retraining", "evidence": "none"},
    )
    assert retraining_cost(settings, SIZE) == RetrainingCost(
        models=12,
        rounds=pytest.approx(4 + 5 / 12 / 2),
        bytes_up=3 * 10 + 15,
        bytes_down=15 * 100,
        bytes_on_disk=3 * (3 * 10 + 15) + 2 * 5 * 1000,
    )
