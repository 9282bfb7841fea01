"""How often the 95% intervals hold the true value, on simulated patients at four sites."""

import argparse
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch

from fedgant.common.evaluation.gain import gain_interval
from fedgant.common.evaluation.metrics import metrics_of
from fedgant.common.evaluation.sums import Sums

METRICS = ("accuracy", "balanced-accuracy", "auroc", "auprc", "f1")
SITES = 4
TRUTH_IMAGES = 450_000


@dataclass(frozen=True)
class Case:
    patients: int
    shares: tuple[float, ...] = (0.95, 0.05)
    """Of each class. The last is the rare one."""
    separation: float = 2.0
    likeness: float = 0.6
    """The part of a score's variance that a patient's images share."""
    images: float = 4
    """A patient's, on average."""
    bias: float = 0.0
    """Against the rare class."""
    label_by_image: bool = False
    is_multi_label: bool = False
    invisible: float = 0.0
    """The part of the patients whose class does not show."""


CASES = {
    "60 patients, 3 of them positive": Case(60),
    "200 patients": Case(200),
    "1,000 patients": Case(1000),
    "200, a model that finds few": Case(200, separation=1, bias=2),
    "200, a nearly perfect model": Case(200, separation=4.5),
    "200, a third of the cases invisible": Case(200, separation=4, invisible=1 / 3),
    "200, images nearly copies": Case(200, likeness=0.95),
    "200, unrelated images": Case(200, likeness=0),
    "600, one image each": Case(600, images=1),
    "100, 30 images each": Case(100, shares=(0.85, 0.15), images=30),
    "12, labels by image": Case(12, shares=(0.8, 0.2), images=20, label_by_image=True),
    "200, five classes": Case(200, shares=(0.5, 0.2, 0.15, 0.1, 0.05)),
    "40, ten classes by image": Case(40, shares=(0.1,) * 10, images=15, label_by_image=True),
    "200, four labels": Case(200, shares=(0.3, 0.2, 0.1, 0.05), is_multi_label=True),
}


def draw(case, patients, rng):
    """The logits of a joint model and of a weaker one, with the labels and the groups."""
    groups = np.repeat(np.arange(patients), rng.geometric(1 / case.images, patients))
    owners = np.arange(len(groups)) if case.label_by_image else groups
    classes, count = len(case.shares), owners[-1] + 1
    if case.is_multi_label:
        truth = labels = (rng.random((count, classes)) < case.shares)[owners].astype(int)
    else:
        labels = rng.choice(classes, count, p=case.shares)[owners]
        truth = np.eye(classes)[labels]
    # Some patients are harder than others, for every class.
    clarity = rng.uniform(0.7, 1.3, patients) if case.likeness else np.ones(patients)
    clarity *= rng.random(patients) >= case.invisible

    def noise():
        shared, own = rng.normal(size=(patients, classes))[groups], rng.normal(size=truth.shape)
        return np.sqrt(case.likeness) * shared + np.sqrt(1 - case.likeness) * own

    def logits(strength, errors):
        found = strength * case.separation * (truth * clarity[groups, None] - 0.5) + errors
        found[:, -1] -= case.bias
        if classes == 2:
            found[:, 0] = 0
        return torch.tensor(found)

    errors = noise()
    alone = logits(0.75, 0.8 * errors + 0.6 * noise())
    return logits(1, errors), alone, torch.tensor(labels), torch.tensor(groups)


def figures(metrics):
    """By name, each figure with its interval. Recall and precision are the rare class's."""
    return {metric: (metrics.value(metric), metrics.interval(metric)) for metric in METRICS} | {
        "recall": (metrics.recall[-1], metrics.recall_intervals[-1]),
        "precision": (metrics.precision[-1], metrics.precision_intervals[-1]),
    }


def alone_figures(logits, labels, groups):
    return figures(metrics_of(Sums.of(logits, labels, groups), curves=False))


def trial(case, rng, with_gain):
    """Only a sample that has every class is judged, since a mean over fewer is another figure."""
    while True:
        joint, alone, labels, groups = draw(case, case.patients, rng)
        counts = labels.sum(0) if case.is_multi_label else labels.bincount(minlength=len(joint.T))
        if counts.all():
            break
    if with_gain:
        ours, theirs = (alone_figures(logits, labels, groups) for logits in (joint, alone))
        return {
            name: (
                ours[name][0] - theirs[name][0],
                gain_interval(joint, alone, labels, groups, name),
            )
            for name in METRICS
        }
    parts = [groups % SITES == site for site in range(SITES)]
    sums = Sums.merge(*(Sums.of(joint[part], labels[part], groups[part]) for part in parts))
    return figures(metrics_of(sums, curves=False))


def measure(case, trials, rng, with_gain=False):
    """By name: the coverage, and the mean width over that of the middle 95% of the estimates."""
    joint, alone, labels, groups = draw(case, int(TRUTH_IMAGES / case.images), rng)
    truth = {name: value for name, (value, _) in alone_figures(joint, labels, groups).items()}
    if with_gain:
        theirs = alone_figures(alone, labels, groups)
        truth = {name: truth[name] - theirs[name][0] for name in METRICS}
    rows = defaultdict(list)
    for _ in range(trials):
        for name, (value, interval) in trial(case, rng, with_gain).items():
            if interval:
                rows[name].append((value, *interval))
    results = {}
    for name, found in rows.items():
        values, lows, highs = np.array(found).T
        covered = ((lows <= truth[name]) & (truth[name] <= highs)).mean()
        results[name] = covered, (highs - lows).mean() / np.ptp(np.quantile(values, [0.025, 0.975]))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1, help="the method was tuned on seed 0")
    parser.add_argument("--gain", action="store_true", help="measure the interval of a gain")
    options = parser.parse_args()
    for number, (title, case) in enumerate(CASES.items()):
        rng = np.random.default_rng([options.seed, number])
        results = measure(case, options.trials, rng, options.gain)
        if not number:
            print(f"| Case | {' | '.join(results)} |\n|{'---|' * (len(results) + 1)}")
        cells = (f"{covered:.1%}, {width:.1f}" for covered, width in results.values())
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
