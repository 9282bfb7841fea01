"""Rounds of ResNet-18 on loopback: plain, with secure aggregation, and with Flower's SecAgg+."""

import argparse
from functools import partial

from benchmarks.speed import contenders, rounds

_FEWEST_SHARES = 3
"""The least that SecAgg+ takes. Each client then masks with two others."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    rounds.add_arguments(parser, ["plain", "masked", "flower", "flower-3"], clients=10)
    parser.add_argument("--images", type=int, default=0, help="train on so many at each client")
    parser.set_defaults(rounds=5)
    arguments = parser.parse_args()
    settings = {"training.epochs": 1}
    masked = settings | {"privacy.secure_aggregation": True}
    systems = {
        "plain": partial(contenders.fedgant, settings=settings),
        "masked": partial(contenders.fedgant, settings=masked),
        "flower": partial(contenders.flower_secagg, arguments.clients),
        "flower-3": partial(contenders.flower_secagg, _FEWEST_SHARES),
    }
    chosen = {name: partial(systems[name], images=arguments.images) for name in arguments.only}
    medians = rounds.compare(chosen, arguments)
    for slower, faster in ("masked", "plain"), ("flower", "masked"), ("flower-3", "masked"):
        if {slower, faster} <= medians.keys():
            seconds, cpu = (medians[slower][k] / medians[faster][k] for k in ("seconds", "all_cpu"))
            print(
                f"{slower} takes {seconds:.2f} times as long as {faster} ({cpu:.2f} in CPU seconds)"
            )


if __name__ == "__main__":
    main()
