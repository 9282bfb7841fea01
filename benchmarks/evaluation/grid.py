"""How far AUROC and AUPRC from the histograms are from scikit-learn's, on several grids."""

import argparse

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score

from fedgant.common.evaluation import histogram
from fedgant.common.evaluation.findings import AREA_TOLERANCE

POWERS = (10, 14, 18, 20, 21, 22, 23)
MODELS = {
    "Ordinary": lambda signal, rng: 2 * signal - 3,
    "Within 0.01 of 0": lambda signal, rng: 0.01 * signal / np.abs(signal).max(),
    "Within 0.01 of -3": lambda signal, rng: 0.01 * signal / np.abs(signal).max() - 3,
    "Within 0.01 of -10": lambda signal, rng: 0.01 * signal / np.abs(signal).max() - 10,
    "Saturated, to ±200": lambda signal, rng: 50 * (signal - 1),
    "Saturated, at ±30": lambda signal, rng: (
        30 * np.sign(signal - 1) + rng.normal(size=len(signal))
    ),
}


def errors(model, rng):
    """For each grid, the greater of the two errors, and the bound that the report would state."""
    positives = rng.integers(10, 31)
    labels = np.arange(20 * positives) < positives
    signal = rng.normal(size=len(labels)) + rng.uniform(0, 2.5) * labels
    scores = model(signal, rng).astype(np.float32).astype(float)
    exact = {
        "auroc": roc_auc_score(labels, scores),
        "auprc": average_precision_score(labels, scores),
    }
    for power in POWERS:
        histogram.BINS_PER_UNIT = 1 << power
        found, _ = histogram.Histogram.of(histogram.bins_of(scores), labels, ~labels)
        error = max(abs(found.area(name) - value) for name, value in exact.items())
        yield error, max(map(found.greatest_error, exact))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1, help="the grid was chosen on seed 0")
    options, unannounced = parser.parse_args(), 0
    print(f"| Scores | {' | '.join(f'2^{p}' for p in POWERS)} |\n|{'---|' * (len(POWERS) + 1)}")
    for title, model in MODELS.items():
        rng = np.random.default_rng(options.seed)
        error, bound = np.array([list(errors(model, rng)) for _ in range(options.trials)]).T
        unannounced += (error > bound + 1e-12).sum()
        missed = (error > AREA_TOLERANCE).mean(1)
        print(f"| {title} | {' | '.join(f'{share:.2%}' for share in missed)} |", flush=True)
    print(f"Errors above the stated bound: {unannounced}")


if __name__ == "__main__":
    main()
