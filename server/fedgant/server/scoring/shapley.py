"""Shapley values of the game in which a coalition's members average their predictions.

A coalition's value is a weighted mean of whether it gets each image right, and Shapley values are
linear in the game. So they are found image by image, which also makes a bootstrap cheap.
"""

import math

import torch
from torch import Tensor

MAX_EXACT_CLIENTS = 10
_SAMPLED_COALITIONS = 10_000


def shapley_by_image(probabilities: Tensor, labels: Tensor, seed: int) -> Tensor:
    """From clients x images x classes to clients x images. The empty coalition scores chance."""
    clients = len(probabilities)
    if clients <= MAX_EXACT_CLIENTS:
        return exact_shapley(probabilities, labels)
    permutations = math.ceil(_SAMPLED_COALITIONS / clients)
    return sampled_shapley(probabilities, labels, permutations, seed)


def balanced_mean(by_image: Tensor, labels: Tensor) -> Tensor:
    """The mean over the last axis, with every class that is present weighing the same."""
    sizes = torch.bincount(labels)
    return (by_image / sizes[labels]).sum(-1) / sizes.count_nonzero()


def exact_shapley(probabilities: Tensor, labels: Tensor) -> Tensor:
    clients = len(probabilities)
    values = torch.zeros(clients, len(labels), dtype=torch.float64)
    for coalition in range(1 << clients):
        inside = torch.tensor([bool(coalition >> client & 1) for client in range(clients)])
        size = coalition.bit_count()
        worth = _right(probabilities[inside].sum(0), labels) if size else _chance(labels)
        # The coalition is "with" for each member, and "without" for each of the others.
        if size:
            values[inside] += worth / (clients * math.comb(clients - 1, size - 1))
        if size < clients:
            values[~inside] -= worth / (clients * math.comb(clients - 1, size))
    return values


def sampled_shapley(probabilities: Tensor, labels: Tensor, permutations: int, seed: int) -> Tensor:
    """Rotates each random order through all its starts, so every client leads equally often.

    Most of the value goes to whoever is first, so that removes most of the sampling noise.
    """
    clients = len(probabilities)
    random = torch.Generator().manual_seed(seed)
    values = torch.zeros(clients, len(labels), dtype=torch.float64)
    draws = math.ceil(permutations / clients)
    for _ in range(draws):
        order = torch.randperm(clients, generator=random)
        for start in range(clients):
            votes, before = torch.zeros_like(probabilities[0]), _chance(labels)
            for client in order.roll(start).tolist():
                after = _right(votes.add_(probabilities[client]), labels)
                values[client] += after - before
                before = after
    return values / (draws * clients)


def _right(votes: Tensor, labels: Tensor) -> Tensor:
    return (votes.argmax(1) == labels).double()


def _chance(labels: Tensor) -> Tensor:
    return torch.full(labels.shape, 1 / len(labels.unique()), dtype=torch.float64)
