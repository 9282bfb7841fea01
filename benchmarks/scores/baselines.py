"""Scores that others use, from the rounds' diffs."""

import numpy as np
import torch
from torch.nn import functional

from benchmarks.scores.retraining import accuracy, averaged
from benchmarks.scores.truth import shapley

_VALIDATION_IMAGES = 1000


def by_cosine(run):
    """The cosine of each diff with the round's aggregate, summed (CGSV)."""
    total = 0
    for _, diffs, counts in _rounds(run):
        flat = torch.stack([torch.cat([d[key].flatten() for key in sorted(d)]) for d in diffs])
        aggregate = torch.from_numpy(counts).float() @ flat
        total += functional.cosine_similarity(flat, aggregate[None]).numpy()
    return total


def by_round_shapley(run, validation):
    """Each round's Shapley value of averaged diffs, summed (MR)."""
    coalitions = range(1 << len(run.members))
    return sum(shapley(_worths(run, *parts, coalitions, validation)) for parts in _rounds(run))


def by_leave_one_out(run, validation):
    """The accuracy that each round's aggregate loses without the client, summed."""
    everyone = (1 << len(run.members)) - 1
    coalitions = [everyone, *(everyone ^ 1 << k for k in range(len(run.members)))]
    worths = sum(_worths(run, *parts, coalitions, validation) for parts in _rounds(run))
    return worths[0] - worths[1:]


def _rounds(run):
    counts = np.array([member.samples for member in run.members], dtype=float)
    for round_ in run.state.rounds:
        diffs = [run.load(round_.diffs[member.name].file) for member in run.members]
        yield run.load(round_.base_model), diffs, counts


def _worths(run, base, diffs, counts, coalitions, validation):
    x, y = validation.x[:_VALIDATION_IMAGES], validation.y[:_VALIDATION_IMAGES]
    worths = []
    for coalition in coalitions:
        weights = counts * [coalition >> k & 1 for k in range(len(diffs))]
        model = averaged(base, diffs, list(weights / weights.sum())) if coalition else base
        run.classifier.model.load_state_dict(model)
        worths.append(accuracy(run.classifier.predict(x), y))
    return np.array(worths)
