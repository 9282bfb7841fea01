import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedgant.server.scoring.shapley import (
    balanced_mean,
    exact_shapley,
    sampled_shapley,
    shapley_by_image,
)

LABELS = torch.tensor([0] * 20 + [1] * 7 + [2] * 3)


def federation(clients, seed):
    """The later a client, the better it is."""
    noise = torch.randn(clients, 30, 3, generator=torch.Generator().manual_seed(seed))
    return (noise + torch.linspace(0, 2, clients).view(-1, 1, 1) * torch.eye(3)[LABELS]).softmax(2)


def worth(members):
    if not len(members):
        return 1 / 3
    right = members.mean(0).argmax(1) == LABELS
    return sum(float(right[label == LABELS].double().mean()) for label in range(3)) / 3


def test_three_clients_by_hand():
    # Each one's probability of class 0, on an image of class 0 and on an image of class 1.
    of_zero = torch.tensor([[0.9, 0.2], [0.8, 0.9], [0.3, 0.75]])
    # v() = 1/2, v(a) = 1, v(b) = 1/2, v(c) = 0, v(ab) = 1/2, v(ac) = 1, v(bc) = v(abc) = 1/2.
    a = (1 / 2) / 3 + 0 / 6 + 1 / 6 + 0 / 3
    b = 0 / 3 + (-1 / 2) / 6 + (1 / 2) / 6 + (-1 / 2) / 3
    c = (-1 / 2) / 3 + 0 / 6 + 0 / 6 + 0 / 3
    labels = torch.tensor([0, 1])
    by_image = shapley_by_image(torch.stack([of_zero, 1 - of_zero], dim=2), labels, seed=0)
    assert balanced_mean(by_image, labels).tolist() == pytest.approx([a, b, c])


def test_every_class_weighs_the_same():
    assert float(balanced_mean(torch.tensor([1, 1, 1, 0]), torch.tensor([0, 0, 0, 4]))) == 0.5


@given(st.integers(1, 4), st.integers(0, 999))
def test_it_is_the_mean_gain_over_all_orders(clients, seed):
    probabilities, gains = federation(clients, seed), [[] for _ in range(clients)]
    for order in map(list, itertools.permutations(range(clients))):
        for place, client in enumerate(order):
            before, now = probabilities[order[:place]], probabilities[order[: place + 1]]
            gains[client].append(worth(now) - worth(before))
    values = balanced_mean(exact_shapley(probabilities, LABELS), LABELS)
    assert values.tolist() == pytest.approx([sum(g) / len(g) for g in gains], abs=1e-9)


def test_twins_are_worth_the_same():
    values = balanced_mean(exact_shapley(federation(3, 0)[[0, 2, 1, 2]], LABELS), LABELS)
    assert float(values[1]) == pytest.approx(float(values[3]))


def test_sampling_is_close_to_exact():
    probabilities = federation(8, 0)
    exact = balanced_mean(exact_shapley(probabilities, LABELS), LABELS)
    sampled = balanced_mean(sampled_shapley(probabilities, LABELS, 800, seed=0), LABELS)
    assert sampled.tolist() == pytest.approx(exact.tolist(), abs=0.01)


def test_a_large_federation_shares_out_exactly_what_it_gained():
    probabilities = federation(40, 0)
    values = balanced_mean(shapley_by_image(probabilities, LABELS, seed=0), LABELS)
    assert float(values.sum()) == pytest.approx(worth(probabilities) - 1 / 3)
