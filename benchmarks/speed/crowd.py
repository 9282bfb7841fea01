"""A thousand clients on MNIST, by `fedgant run`, and how a round's time grows with those picked."""

import argparse
import json
import subprocess
import time
from statistics import median

from benchmarks.running import fedgant_command, scratch_folder
from benchmarks.scores.tables import print_table
from benchmarks.speed import meters


def run(root, picked, more):
    settings = {
        "data.name": "mnist",
        "data.root": root,
        "federation.clients": 1000,
        "federation.per_round": picked,
    }
    with scratch_folder() as folder:
        start = time.monotonic()
        command = fedgant_command("run", folder, settings | more)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            peak = meters.peak_of_family(process)
        assert not process.returncode
        report = json.loads((folder / "report.json").read_text())
        return report, time.monotonic() - start, peak, meters.disk_bytes(folder)


def whole_run(root):
    report, seconds, peak, disk = run(root, 100, {"federation.rounds": 20, "audition.epochs": 40})
    shares = [client["share"] for client in report["clients"] if client["share"] is not None]
    docked = sum(c["rounds_credited"] < c["rounds_picked"] for c in report["clients"])
    print(
        f"{seconds:.0f} s, of which rounds {sum(row['duration'] for row in report['rounds']):.0f}; "
        f"{peak / 1e9:.2f} GB of memory, {disk / 1e9:.2f} GB of disk; accuracy "
        f"{report['rounds'][-1]['accuracy']:.1%}; {len(shares)} shares from {min(shares):.3%} to "
        f"{max(shares):.3%}; {docked} clients lost a round's credit"
    )


def by_clients_picked(root):
    rows = []
    for picked in (25, 100, 400):
        report, *_ = run(root, picked, {"federation.rounds": 5, "scoring.evidence": "none"})
        seconds = median(row["duration"] for row in report["rounds"])
        rows.append([str(picked), f"{seconds:.1f}", f"{1000 * seconds / picked:.0f}"])
    print_table(["Picked of 1,000", "Seconds a round", "Milliseconds for each"], rows)


def main():
    parts = {"whole": whole_run, "picked": by_clients_picked}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", default="", help="holds MNIST/")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for part in arguments.only:
        parts[part](arguments.data_root)


if __name__ == "__main__":
    main()
