"""Both scoring methods at epsilon 3, against exact Shapley values at each run's own noise."""

import argparse
import os
from functools import partial
from statistics import fmean

import numpy as np
import torch

from benchmarks.scores.data_sets import ROOT_VARIABLE
from benchmarks.scores.measured.truth import noise
from benchmarks.scores.private.runs import PrivateCase, Run
from benchmarks.scores.simulation import interval_cells
from benchmarks.scores.tables import print_table
from benchmarks.scores.truth import misallocation

SUITES = {"looks": (6, 6), "faulty": (8, 6), "large": (4, 3), "rare-skewed": (4, 12), "ten": (3, 2)}
"""The federations of each, and the seeds of each truth."""
_RUNS, _REPORTS = 3, 3
"""Retraining is cheap, so it has several runs, each with several draws of the reports' noise."""


def _by_retraining(case):
    runs = (Run(case, "retraining", repeat) for repeat in range(_RUNS))
    return [outcome for run in runs for outcome in run.by_retraining(_REPORTS)]


def _by_votes(case):
    run = Run(case, "votes")
    evaluation = run.evaluation()
    return [run.by_votes(evaluation.logits, evaluation.findings)]


METHODS = {"retraining": _by_retraining, "votes": _by_votes}


def _truth(case, method):
    run = Run(case, method)
    return np.array([run.truth(repeat) for repeat in range(SUITES[case.suite][1])])


def _unscored(case):
    run, everyone = Run(case, "unscored"), [(1 << len(case.sites)) - 1]
    return fmean(run.worths(everyone, seed)[0] for seed in range(SUITES[case.suite][1]))


def _row(cases, method):
    seeds = {
        case: case.kept(f"private-truth-{method}", partial(_truth, case, method)) for case in cases
    }
    truths = {case: seeds[case][:, :-1].mean(0) for case in cases}
    found = [
        (outcome, truths[case])
        for case in cases
        for outcome in case.kept(f"private-{method}", partial(METHODS[method], case))
    ]
    parts = (
        fmean(misallocation(outcome["values"], truth) for outcome, truth in found),
        fmean(misallocation([1] * len(truth), truth) for truth in truths.values()),
        fmean(misallocation([len(s.data) for s in case.sites], truths[case]) for case in cases),
        fmean(noise(own[:, :-1]) for own in seeds.values()),
    )
    joint = fmean(own[:, -1].mean() for own in seeds.values())
    unscored = fmean(case.kept("private-unscored", partial(_unscored, case)) for case in cases)
    return [
        *(cases[0].suite, method, *(f"{part:.1%}" for part in parts)),
        *interval_cells(*zip(*found, strict=True)),
        sum(len(outcome["flags"]) for outcome, _ in found),
        f"{joint:.1%} of {unscored:.1%}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="", help="holds cifar10-jpeg/")
    parser.add_argument("--half", choices=["tuning", "report"], required=True)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=SUITES)
    arguments = parser.parse_args()
    os.environ[ROOT_VARIABLE] = arguments.data_root
    torch.set_num_threads(1)
    rows = []
    for suite in arguments.only:
        cases = [PrivateCase(suite, arguments.half, draw) for draw in range(SUITES[suite][0])]
        rows += [_row(cases, method) for method in METHODS]
    headings = ["Suite", "Method", "Misallocated", "Equal split", "By count", "Truth's noise"]
    print_table([*headings, "Held", "Half-width", "Flags", "Joint model"], rows)


if __name__ == "__main__":
    main()
