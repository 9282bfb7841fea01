"""GTG-Shapley's five settings: ten clients in five pairs of twins."""

import itertools

import numpy as np

from benchmarks.scores.data_sets import open_data_set, small_cnn
from benchmarks.scores.federations import CLASSES, Federation, Holding
from benchmarks.scores.members import members_of
from benchmarks.scores.simulation import Run, run_seed, shares_of
from benchmarks.scores.tables import print_table

# From the best pair to the worst, where there is an order.
_PAIRS = {
    "iid": lambda _: Holding(),
    "two-classes": lambda p: Holding(mix=tuple(16 if c // 2 == p else 1 for c in range(CLASSES))),
    "sizes": lambda p: Holding(size=600 - 100 * p),
    "wrong-labels": lambda p: Holding(wrong_labels=0.05 * p),
    "pixel-noise": lambda p: Holding(pixel_noise=2 * 0.05 * p),
}
_ORDERED = ("sizes", "wrong-labels", "pixel-noise")


def cases(draw):
    return [Federation(data, name, draw) for data in ("mnist", "fashion-mnist") for name in _PAIRS]


def measure(federation):
    holdings = [_PAIRS[federation.scenario](k // 2) for k in range(10)]
    seed, spec = run_seed(federation), open_data_set(federation.data).spec
    members = members_of(federation, holdings)
    scores = Run(f"pairs/{federation}", small_cnn(spec, seed), members, seed).score()
    return {"shares": shares_of(scores), "flagged": sum(bool(c.flag_codes) for c in scores.clients)}


def show(results):
    rows = []
    for federation, result in results.items():
        twins = np.reshape(result["shares"], (5, 2))
        means = twins.mean(1)
        reversal = max(0, *(worse - better for better, worse in itertools.combinations(means, 2)))
        rows.append(
            [
                str(federation),
                ", ".join(f"{100 * mean:.1f}" for mean in means),
                f"{100 * abs(np.diff(twins)).max():.1f}",
                f"{100 * reversal:.1f}" if federation.scenario in _ORDERED else "",
                result["flagged"],
            ]
        )
    headings = [
        "Setting",
        "Each pair's mean share, %",
        "Widest gap between twins",
        "Worst reversal",
    ]
    print_table([*headings, "Flagged"], rows)
