"""How fast status answers while the coordinator is busy, and how fast the commands start."""

import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import grpc
import numpy as np

from benchmarks.running import scratch_folder
from benchmarks.scores.tables import print_table
from benchmarks.speed import contenders
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub

_SETTINGS = {"scoring.evidence": "samples", "audition.epochs": 1}
_PAUSE_SECONDS = 0.02
_LIBRARIES = "import grpc, google.protobuf.json_format, pydantic.main, rich.table, typer"


def waits_by_activity(address):
    """A call that spans two activities counts for both."""
    waits, before = defaultdict(list), None
    with Destination(address).open_channel() as channel:
        grpc.channel_ready_future(channel).result(120)
        stub = CoordinatorStub(channel)
        while before != "done":
            start = time.monotonic()
            status = stub.GetStatus(pb.GetStatusRequest()).status
            activity = status.phase
            if status.phase == "training":
                activity = "transfers" if status.rounds[-1].state == "training" else "aggregation"
            for each in {before, activity} - {None, "done"}:
                waits[each].append(1000 * (time.monotonic() - start))
            before = activity
            time.sleep(_PAUSE_SECONDS)
    return waits


def start_up(program, *arguments):
    def once():
        start = time.monotonic()
        command = [Path(sys.executable).with_name(program), *arguments]
        # As after `pip install`, the modules are compiled only once.
        compiled = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=compiled)
        return time.monotonic() - start

    return median(once() for _ in range(11))


def main():
    with (
        scratch_folder() as folder,
        contenders.fedgant(folder, 10, 30, _SETTINGS, "--keep-serving") as coordinator,
    ):
        threading.Thread(target=coordinator.stdout.read, daemon=True).start()
        rows = [
            [activity, str(len(ms)), *(f"{x:.0f}" for x in np.percentile(ms, [50, 99, 100]))]
            for activity, ms in waits_by_activity(coordinator.address).items()
        ]
        print_table(["During", "Calls", "Median, ms", "99th percentile", "Slowest"], rows)
        time.sleep(10)
        print(f"--help: {start_up('fedgant', '--help'):.2f} s")
        print(f"status ADDRESS: {start_up('fedgant', 'status', str(coordinator.address)):.2f} s")
        print(f"status DIR: {start_up('fedgant', 'status', folder / 'run'):.2f} s")
        print(f"Its libraries alone: {start_up('python', '-c', _LIBRARIES):.2f} s")


if __name__ == "__main__":
    main()
