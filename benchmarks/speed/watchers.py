"""Whether thirty WatchStatus streams slow a run that is past round 1,100."""

import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import grpc

from benchmarks.running import scratch_folder
from benchmarks.scores.tables import print_table
from benchmarks.speed import contenders, meters
from fedgant.common.wire.channel import Destination
from fedgant.proto import coordinator_pb2 as pb
from fedgant.proto.coordinator_pb2_grpc import CoordinatorStub

_FROM_ROUND = 1100
_WATCHERS = 30
_SECONDS = 5
_TURNS = 4


@contextmanager
def watching(address, count):
    """Yields a list that gains an entry with each message that a watcher receives."""
    received = []

    def read(stream):
        with suppress(grpc.RpcError):
            for _ in stream:
                received.append(None)

    with ExitStack() as stack:
        for _ in range(count):
            stub = CoordinatorStub(stack.enter_context(Destination(address).open_channel()))
            stream = stub.WatchStatus(pb.WatchStatusRequest())
            threading.Thread(target=read, args=[stream], daemon=True).start()
        yield received


def main():
    with (
        scratch_folder() as folder,
        contenders.fedgant(folder, 2, 100_000, {"model": "cnn"}) as coordinator,
    ):
        closed = []

        def count_rounds():
            for line in coordinator.stdout:
                if "reported 2/2" in line:
                    closed.append(None)

        threading.Thread(target=count_rounds, daemon=True).start()
        while len(closed) < _FROM_ROUND:
            assert coordinator.poll() is None
            time.sleep(0.1)
        totals = {0: [0, 0, 0], _WATCHERS: [0, 0, 0]}
        # They take turns, since the run grows and the machine's load changes.
        for watchers in [0, _WATCHERS] * _TURNS:
            with watching(coordinator.address, watchers) as received:
                rounds, cpu = len(closed), meters.cpu_seconds(coordinator.pid)
                time.sleep(_SECONDS)
                totals[watchers][0] += len(closed) - rounds
                totals[watchers][1] += meters.cpu_seconds(coordinator.pid) - cpu
                totals[watchers][2] += len(received)
    print_table(
        ["Watchers", f"Rounds in {_TURNS * _SECONDS} s", "Coordinator's CPU, s", "Messages"],
        [[str(n), str(rounds), f"{cpu:.1f}", str(got)] for n, (rounds, cpu, got) in totals.items()],
    )


if __name__ == "__main__":
    main()
