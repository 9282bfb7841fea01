"""Rounds of ResNet-18 on loopback: fedgant beside Flower, NVFlare and two floors, taking turns."""

import argparse
import os
import re
import time
from statistics import median

from benchmarks.running import scratch_folder
from benchmarks.scores.tables import print_table
from benchmarks.speed import contenders, meters

_WARM_UP = 2


def ends_of_rounds(coordinator, rounds):
    """Each round's number, as the coordinator announces its end."""
    lines = (line for line in coordinator.stdout if re.search(r"Round +\d+/", line))
    for number in range(1, rounds + 1):
        if not next(lines, None):
            raise RuntimeError(f"{coordinator.args} ended in round {number}")
        yield number


def measure(contender, clients, rounds):
    """A spare round keeps the coordinator alive to be read."""
    with scratch_folder() as folder, contender(folder, clients, rounds + 1) as process:
        marks = [_readings(process) for _ in ends_of_rounds(process, rounds)]
        peak = meters.peak_bytes(process.pid)
    start, end, timed = marks[_WARM_UP - 1], marks[-1], rounds - _WARM_UP
    return {key: (end[key] - start[key]) / timed for key in end} | {"peak": peak}


def _readings(coordinator):
    return {
        "seconds": time.monotonic(),
        "cpu": meters.cpu_seconds(coordinator.pid),
        "all_cpu": meters.family_cpu_seconds(os.getpid()) - meters.cpu_seconds(os.getpid()),
    }


def _print_ratios(medians):
    def ratio(slower, faster):
        seconds, cpu = (
            medians[slower][key] / medians[faster][key] for key in ["seconds", "all_cpu"]
        )
        return f"{seconds:.2f} times ({cpu:.2f} in CPU seconds)"

    for name in sorted(medians.keys() & {"flower", "nvflare"}):
        print(f"{name} takes {ratio(name, 'fedgant')} as long as fedgant")
    if "durable" in medians:
        print(f"fedgant takes {ratio('fedgant', 'durable')} as long as the durable floor")


def add_arguments(parser, names, clients):
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--clients", type=int, default=clients)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=3)


def compare(systems, arguments):
    """Measures the systems in turns, prints the table, and gives the medians."""
    trials = {name: [] for name in systems}
    for _ in range(arguments.trials):
        for name, results in trials.items():
            results.append(measure(systems[name], arguments.clients, arguments.rounds))
    rows, medians = [], {}
    for name, results in trials.items():
        middle = medians[name] = {key: median(r[key] for r in results) for key in results[0]}
        seconds = [result["seconds"] for result in results]
        spread = f"{middle['seconds']:.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        figures = middle["all_cpu"], middle["cpu"], middle["peak"] / 1e9
        rows.append([name, spread, *(f"{figure:.2f}" for figure in figures)])
    cpu = ["CPU seconds of all processes", "Of the coordinator"]
    print_table(["", "Seconds a round", *cpu, "Its peak memory, GB"], rows)
    if "fedgant" in medians:
        _print_ratios(medians)
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, ["flower", "nvflare", "bare", "durable", "fedgant"], clients=10)
    arguments = parser.parse_args()
    compare({name: getattr(contenders, name) for name in arguments.only}, arguments)


if __name__ == "__main__":
    main()
