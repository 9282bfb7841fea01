"""How often a private run's 95% intervals hold the true value, and how often a figure is given."""

import argparse
from collections import defaultdict

import numpy as np

from benchmarks.evaluation.coverage import SITES, TRUTH_IMAGES, Case, alone_figures, draw, figures
from fedgant.common.config.settings import Settings
from fedgant.common.evaluation.intervals import difference
from fedgant.common.plan import ImageSpec, Plan
from fedgant.common.privacy.noisy_counts import NoisyCounts, noise_of_test
from fedgant.common.privacy.noisy_metrics import estimate_of, metrics_of

COLUMNS = ("accuracy", "balanced-accuracy", "auroc", "f1", "recall", "precision", "gain")
CASES = {
    "200 patients": Case(200),
    "1,000 patients": Case(1000),
    "1,000, a model that finds few": Case(1000, separation=1, bias=2),
    "1,000, a nearly perfect model": Case(1000, separation=4.5),
    "1,000, images nearly copies": Case(1000, likeness=0.95),
    "300, one image each, even classes": Case(300, shares=(0.5, 0.5), images=1),
    "2,000, one image each": Case(2000, images=1),
    "100, 30 images each": Case(100, shares=(0.85, 0.15), images=30),
    "600, one image each, ten classes": Case(600, shares=(0.1,) * 10, images=1),
    "1,000, five classes": Case(1000, shares=(0.5, 0.2, 0.15, 0.1, 0.05)),
    "1,000, four labels": Case(1000, shares=(0.3, 0.2, 0.1, 0.05), is_multi_label=True),
}


def noises(epsilon):
    """Of the final test and of the audition's, in a run that tests no rounds."""
    settings = Settings(privacy={"epsilon": epsilon}, scoring={"evidence": "private"})
    plan = Plan(
        **settings.model_dump(include={"seed", "model", "training", "audition", "privacy"}),
        **settings.scoring.model_dump(include={"evidence", "samples_per_client", "epsilon"}),
        run_id="benchmark",
        images=ImageSpec(classes=("no", "yes"), shape=(1, 8, 8)),
        sharding=None,
        rounds=1,
    )
    return noise_of_test(plan, "final"), noise_of_test(plan, "audition")


def trial(case, rng, final_noise, audition_noise):
    """The pooled figures, and the first site's gain in accuracy."""
    joint, alone, labels, groups = draw(case, case.patients, rng)
    parts = [groups % SITES == site for site in range(SITES)]
    sent = [NoisyCounts.of(joint[p], labels[p], groups[p], final_noise, True) for p in parts]
    own = NoisyCounts.of(*(x[parts[0]] for x in (alone, labels, groups)), audition_noise, False)
    after, before = estimate_of(sent[0], "accuracy"), estimate_of(own, "accuracy")
    gain = None, after and before and difference(after, before, correlation=0)
    return figures(metrics_of(NoisyCounts.merge(*sent))) | {"gain": gain}


def measure(case, trials, rng, epsilon, truth_images=TRUTH_IMAGES):
    """By name: the coverage, the mean half-width, and the part of the trials with a figure."""
    joint, alone, labels, groups = draw(case, int(truth_images / case.images), rng)
    truth = {name: value for name, (value, _) in alone_figures(joint, labels, groups).items()}
    truth["gain"] = truth["accuracy"] - alone_figures(alone, labels, groups)["accuracy"][0]
    rows, noise = defaultdict(list), noises(epsilon)
    for _ in range(trials):
        for name, (_, interval) in trial(case, rng, *noise).items():
            rows[name] += [interval] if interval else []
    return {
        name: (
            np.mean([low <= truth[name] <= high for low, high in found]),
            np.mean([high - low for low, high in found]) / 2,
            len(found) / trials,
        )
        for name, found in rows.items()
        if found
    }


def _cell(covered, reach, given):
    return f"{covered:.0%}, {100 * reach:.0f}" + f" ({given:.0%})" * (given < 0.995)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=1, help="the method was tuned on seed 0")
    parser.add_argument("--epsilon", type=float, default=3)
    options = parser.parse_args()
    print(f"| Case | {' | '.join(COLUMNS)} |\n|{'---|' * (len(COLUMNS) + 1)}")
    for number, (title, case) in enumerate(CASES.items()):
        rng = np.random.default_rng([options.seed, number])
        found = measure(case, options.trials, rng, options.epsilon)
        cells = (_cell(*found[name]) if name in found else "" for name in COLUMNS)
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
