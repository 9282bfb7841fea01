"""Whether the coordinator's memory and disk grow with the clients or the rounds."""

from benchmarks.running import scratch_folder
from benchmarks.scores.tables import print_table
from benchmarks.speed import contenders, meters
from benchmarks.speed.rounds import ends_of_rounds

# With scoring on, the coordinator keeps the most: every audition, and every latest diff.
_SCORED = {"scoring.evidence": "samples", "audition.epochs": 1}


def measure(clients, marks):
    with (
        scratch_folder() as folder,
        contenders.fedgant(folder, clients, marks[-1] + 1, _SCORED) as coordinator,
    ):
        disk = 0
        for number in ends_of_rounds(coordinator, marks[-1]):
            disk = max(disk, meters.disk_bytes(folder / "run"))
            if number in marks:
                peak = meters.peak_bytes(coordinator.pid)
                yield [str(clients), str(number), f"{peak / 1e9:.2f}", f"{disk / 1e9:.2f}"]


def main():
    rows = [*measure(10, [5, 10, 100]), *measure(100, [5])]
    print_table(["Clients", "After round", "Peak memory, GB", "Largest run folder, GB"], rows)


if __name__ == "__main__":
    main()
