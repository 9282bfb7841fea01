"""Exact Shapley values from retraining. They take hours in all, so they are committed."""

import itertools
import json
import math
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.scores.data_sets import open_data_set, small_cnn
from benchmarks.scores.federations import CLASSES, ROUNDS
from benchmarks.scores.retraining import accuracy, retrain
from fedgant.common.seeds import derive_seed

SEEDS = 3
MIN_INEQUALITY = 0.15
_TRUTHS = Path(__file__).with_name("truths")


def shapley(worth):
    """`worth` has the value of every coalition, at the index of its bit mask."""
    clients = len(worth).bit_length() - 1
    values = np.zeros(clients)
    for k, coalition in itertools.product(range(clients), range(len(worth))):
        if not coalition >> k & 1:
            orders = clients * math.comb(clients - 1, coalition.bit_count())
            values[k] += (worth[coalition | 1 << k] - worth[coalition]) / orders
    return values


def as_shares(values):
    """Clipped at 0 and scaled to sum to 1. A score that pays nobody is an equal split."""
    clipped = np.clip(np.asarray(values, dtype=float), 0, None)
    return clipped / clipped.sum() if clipped.any() else np.full(len(clipped), 1 / len(clipped))


def misallocation(values, truth):
    return float(abs(as_shares(values) - as_shares(truth)).sum() / 2)


def truth_by_seed(federation, seeds=SEEDS):
    """Seeds x clients."""
    file = _TRUTHS / f"{federation}.jsonl"
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = file.read_text().splitlines() if file.exists() else []
    while len(lines) < seeds:
        lines.append(json.dumps(_coalition_accuracies(federation, len(lines))))
        file.write_text("\n".join(lines) + "\n")
    return np.array([shapley(json.loads(line)) for line in lines[:seeds]])


def is_unequal_enough(federation):
    """Gives up on a federation as soon as the seeds so far say that an equal split is too fair."""
    truths = (truth_by_seed(federation, seeds).mean(0) for seeds in range(1, SEEDS + 1))
    return all(misallocation(np.ones(len(t)), t) >= MIN_INEQUALITY for t in truths)


def seed_noise(by_seed):
    """The mean misallocation between two seeds' truths."""
    return fmean(misallocation(a, b) for a, b in itertools.combinations(by_seed, 2))


def _coalition_accuracies(federation, repeat):
    data_set, seed = open_data_set(federation.data), derive_seed(repeat, "truth", str(federation))
    classifier = small_cnn(data_set.spec, seed)
    trains = [holding.trains for holding in federation.holdings()]
    accuracies = [1 / CLASSES]
    for model in retrain(classifier, federation.deal(), trains, ROUNDS, seed).values():
        classifier.model.load_state_dict(model)
        accuracies.append(accuracy(classifier.predict(data_set.test.x), data_set.test.y))
    return accuracies
