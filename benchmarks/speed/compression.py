"""Bytes, accuracy and shares of real runs, with and without compression."""

import argparse
from statistics import fmean

from benchmarks.running import CACHE, run_fedgant
from benchmarks.scores.tables import print_table

_LEVELS = ("none", "16-bit", "8-bit")


def run(root, level, seed):
    settings = {
        "seed": seed,
        "data.name": "fashion-mnist",
        "data.root": root,
        "data.limit": 10_000,
        "data.partition": "dirichlet",
        "federation.clients": 5,
        "federation.rounds": 15,
        "training.epochs": 1,
        "audition.epochs": 4,
        "compression.diffs": level,
        "compression.model": level,
    }
    return run_fedgant(CACHE / "compression" / f"{level}-{seed}", settings)


def traffic(report):
    return sum(row["bytes_up"] + row["bytes_down"] for row in report["rounds"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="", help="holds FashionMNIST/")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    runs = {n: [run(arguments.data_root, n, seed) for seed in arguments.seeds] for n in _LEVELS}
    rows = []
    for level, reports in runs.items():
        accuracies = [report["rounds"][-1]["accuracy"] for report in reports]
        clients = [
            pair
            for report, exact in zip(reports, runs["none"], strict=True)
            for pair in zip(report["clients"], exact["clients"], strict=True)
        ]
        rows.append(
            [
                level,
                f"{traffic(reports[0]) / 1e6:.1f}",
                f"{traffic(runs['none'][0]) / traffic(reports[0]):.2f}",
                f"{fmean(accuracies):.2%} ({', '.join(f'{a:.2%}' for a in accuracies)})",
                f"{100 * max(abs(one['share'] - exact['share']) for one, exact in clients):.1f}",
                str(sum(one["rounds_picked"] - one["rounds_credited"] for one, _ in clients)),
            ]
        )
    titles = ["Both ways", "MB", "Times fewer", "Test accuracy", "Largest change of a share"]
    print_table([*titles, "Rounds not credited"], rows)


if __name__ == "__main__":
    main()
