"""Rounds of ResNet-18 on loopback: fedgant beside Flower and two floors, taking turns."""

import argparse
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
        marks = [
            (time.monotonic(), meters.cpu_seconds(process.pid))
            for _ in ends_of_rounds(process, rounds)
        ]
        peak = meters.peak_bytes(process.pid)
    (start, cpu_before), (end, cpu_after) = marks[_WARM_UP - 1], marks[-1]
    timed = rounds - _WARM_UP
    return {"seconds": (end - start) / timed, "cpu": (cpu_after - cpu_before) / timed, "peak": peak}


def main():
    names = ["flower", "bare", "durable", "fedgant"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=3)
    arguments = parser.parse_args()
    trials = {name: [] for name in arguments.only}
    for _ in range(arguments.trials):
        for name, results in trials.items():
            results.append(measure(getattr(contenders, name), arguments.clients, arguments.rounds))
    rows = []
    for name, results in trials.items():
        seconds, cpu, peak = ([result[key] for result in results] for key in results[0])
        spread = f"{median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        rows.append([name, spread, f"{median(cpu):.2f}", f"{median(peak) / 1e9:.2f}"])
    print_table(["", "Seconds a round", "Coordinator CPU seconds", "Its peak memory, GB"], rows)


if __name__ == "__main__":
    main()
