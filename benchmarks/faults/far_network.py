"""A TLS run between network namespaces, over a slow link with an outage and a forgetful NAT.

    sudo .venv/bin/python -m benchmarks.faults.far_network
    sudo .venv/bin/python -m benchmarks.faults.far_network --drop-every 30

The clients reach only the middlebox, one by IPv4 and one by IPv6, and it forwards to another port
of the coordinator's. The same run on loopback gives the model to compare with.

With --drop-every, the link drops all its connections again and again instead, and the bytes are
compared with those of the same run on a steady link.
"""

import argparse
import contextlib
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.faults.middlebox import Middlebox
from benchmarks.faults.namespaces import Host
from benchmarks.scores.tables import print_table
from fedgant.common.wire.resume_note import ResumeNote

FEDGANT = str(Path(sys.executable).with_name("fedgant"))
LINK = {"round_trip": 0.1, "bits_per_second": 20e6, "idle_seconds": 40}
OUTAGE_SECONDS = 120
PATIENCE = 3600
OTHER_TREE_SECONDS = 600
MOST_EXTRA = 0.1

CONFIG = """
model: resnet18
data: {name: demo, limit: 1000}
federation: {clients: 2, rounds: 2}
training: {epochs: 1, lr: 0.01}
audition: {epochs: 1}
scoring: {gant: {steps: 5}}
"""
# West trains for longer than the NAT's patience, while east has nothing to do.
EPOCHS = {"east": 1, "west": 30}
COORDINATOR = "192.0.2.2"
GATEWAYS = {"east": "198.51.100.1", "west": "2001:db8::1"}
CLIENTS = {"east": "198.51.100.2", "west": "2001:db8::2"}
FORWARDED_PORT = 443


class Federation:
    def __init__(self, folder, stack, epochs=EPOCHS, tree=None):
        """`tree` is another copy of the repository, whose code is run in place of this one's."""
        folder.mkdir()
        self._epochs = epochs
        self._environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
        if tree:
            roots = (
                tree.resolve() / root for root in ("proto", "common", "server", "client", "cli")
            )
            self._environment["PYTHONPATH"] = os.pathsep.join(map(str, roots))
        (folder / "config.yaml").write_text(CONFIG)
        self.folder, self._stack, self._processes = folder, stack, {}
        self._deadline = time.monotonic() + PATIENCE

    def start(self, coordinator, listen, hosts, addresses):
        for name, address in addresses.items():
            invite = [FEDGANT, "invite", "run", name, "--address", address]
            subprocess.run(
                invite, cwd=self.folder, env=self._environment, check=True, capture_output=True
            )
        self._start("coordinator", coordinator, f"serve config.yaml --out run --listen {listen}")
        for name, host in hosts.items():
            self._start(name, host, f"join {name}.invite --epochs {self._epochs[name]}")

    def _start(self, title, host, arguments):
        command = host.inside([FEDGANT, *arguments.split(), "--device=cpu"])
        with (self.folder / f"{title}.log").open("w") as log:
            process = subprocess.Popen(
                command, cwd=self.folder, stdout=log, stderr=log, env=self._environment
            )
        self._stack.callback(lambda: (process.kill(), process.wait()))
        self._processes[title] = process

    def log(self, title):
        return (self.folder / f"{title}.log").read_text()

    def wait_until(self, condition):
        while not condition():
            failed = [title for title, process in self._processes.items() if process.poll()]
            if failed or time.monotonic() > self._deadline:
                logs = "\n".join(map(self.log, failed or self._processes))
                raise SystemExit(f"The run has failed or is stuck:\n{logs}")
            time.sleep(0.05)

    def uploaded(self):
        """The bytes of the largest upload under way."""
        with contextlib.suppress(FileNotFoundError):
            files = (self.folder / "run/state/files").glob("upload-*-diff.partial")
            return max((ResumeNote(file).read().offset for file in files), default=0)
        return 0

    def is_over(self):
        return all(process.poll() == 0 for process in self._processes.values())

    def finish(self):
        self.wait_until(self.is_over)
        return (self.folder / "run/model.safetensors").read_bytes()


def lay_out(stack, number=0):
    titles = "hub", "box", *CLIENTS
    hosts = {title: stack.enter_context(Host(f"{title}{number}").existing()) for title in titles}
    hosts["box"].wire_to(hosts["hub"], "192.0.2.1/24", f"{COORDINATOR}/24")
    for name, address in CLIENTS.items():
        bits = 64 if ":" in address else 24
        hosts["box"].wire_to(hosts[name], f"{GATEWAYS[name]}/{bits}", f"{address}/{bits}")
    return hosts


def forward(stack, host, box):
    def listen():
        options = {"family": socket.AF_INET6, "dualstack_ipv6": True}
        stack.enter_context(box.listening(socket.create_server(("::", FORWARDED_PORT), **options)))

    host.call(listen)


def start_far(far, hosts):
    addresses = {n: f"{f'[{g}]' if ':' in g else g}:{FORWARDED_PORT}" for n, g in GATEWAYS.items()}
    far.start(hosts["hub"], "0.0.0.0:50051", {name: hosts[name] for name in CLIENTS}, addresses)
    far.wait_until(lambda: "It listens on" in far.log("coordinator"))


def round_trip_of(connection):
    """Seconds from the first bytes of a wrong handshake to the coordinator's hanging up."""
    start = time.monotonic()
    connection.sendall(b"not a TLS handshake")
    with contextlib.suppress(ConnectionError):
        connection.recv(100)
    return time.monotonic() - start


def cut_off(box_host, federation):
    """The kernel discards packets to both clients, and nothing tells anybody."""
    federation.wait_until(lambda: "round=1 client=- Round opened" in federation.log("coordinator"))
    federation.wait_until(lambda: federation.uploaded() > 15e6)
    print(f"The outage starts {federation.uploaded() / 1e6:.0f} MB into an upload", flush=True)
    for address in CLIENTS.values():
        box_host.ip(f"route add blackhole {address}")
    time.sleep(OUTAGE_SECONDS)
    for address in CLIENTS.values():
        box_host.ip(f"route delete blackhole {address}")


def with_an_outage():
    with contextlib.ExitStack() as stack:
        root, hosts = Path(stack.enter_context(tempfile.TemporaryDirectory())), lay_out(stack)
        near, hub = Federation(root / "near", stack), hosts["hub"]
        loopback = "127.0.0.1:50051"
        near.start(hub, loopback, dict.fromkeys(CLIENTS, hub), dict.fromkeys(CLIENTS, loopback))
        undisturbed = near.finish()

        box, start = Middlebox((COORDINATOR, 50051), **LINK), time.monotonic()
        forward(stack, hosts["box"], box)
        far = Federation(root / "far", stack)
        start_far(far, hosts)
        gateway = GATEWAYS["east"], FORWARDED_PORT
        with hosts["east"].call(socket.create_connection, gateway, 10) as connection:
            print(f"A round trip takes {round_trip_of(connection) * 1000:.0f} ms", flush=True)
        cut_off(hosts["box"], far)
        is_same = far.finish() == undisturbed
        print(far.log("coordinator"))
        logs = {name: far.log(name) for name in CLIENTS}
        epochs = {name: len(re.findall(r"Round \d/2  epoch", log)) for name, log in logs.items()}
        has_retrained = epochs != {name: 2 * count for name, count in EPOCHS.items()}
        for name, log in logs.items():
            print(*re.findall(r".* (?:Lost the coordinator|Reconnected).*", log), sep="\n")
            print(f"{name} trained {epochs[name]} epochs in the two rounds")
        print(
            f"Done in {time.monotonic() - start:.0f} s. The link carried "
            f"{box.up.carried / 1e6:.0f} MB up and {box.down.carried / 1e6:.0f} MB down, "
            f"on {box.connections} connections, "
            f"of which the middlebox forgot {box.forgotten}. The model is "
            f"{'the same as' if is_same else 'NOT the same as'} on loopback."
        )
        return not is_same or has_retrained


@dataclass(frozen=True)
class Outcome:
    seconds: float
    drops: int
    diffs: int
    carried: int
    """By the link, both ways."""
    sent: int
    """By the hosts, with TCP's own bytes and all that was lost in the middlebox's buffers."""
    model: bytes | None = field(repr=False)


def on_a_dropping_link(folder, number, period=math.inf, silently=False, tree=None):
    with contextlib.ExitStack() as stack:
        hosts, box = lay_out(stack, number), Middlebox((COORDINATOR, 50051), **LINK)
        forward(stack, hosts["box"], box)
        far = Federation(folder / str(number), stack, dict.fromkeys(CLIENTS, 1), tree)
        start_far(far, hosts)
        start, drops = time.monotonic(), 0

        def drop_until_over():
            nonlocal drops
            seconds = time.monotonic() - start
            if seconds > (drops + 1) * period:
                box.drop(silently)
                drops += 1
            return far.is_over() or (tree and seconds > OTHER_TREE_SECONDS)

        far.wait_until(drop_until_over)
        outcome = Outcome(
            time.monotonic() - start,
            drops,
            far.log("coordinator").count(" accepted: "),
            box.up.carried + box.down.carried,
            hosts["box"].received(),
            far.finish() if far.is_over() else None,
        )
        print(f"Link {number + 1}: {outcome}", flush=True)
        return outcome


def with_drops(period, tree):
    links = {"Steady": (), "Reset": (period,), "Forgotten": (period, True)}
    if tree:
        links[f"Reset, with {tree.name}"] = period, False, tree
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(len(links)) as pool:
        runs = [
            pool.submit(on_a_dropping_link, Path(root), number, *link)
            for number, link in enumerate(links.values())
        ]
        outcomes = [run.result() for run in runs]
    steady, rows = outcomes[0], []
    for name, one in zip(links, outcomes, strict=True):
        sizes = (
            f"{size / 1e6:.1f}" + f" ({size / usual - 1:+.1%})" * bool(one.model and one.drops)
            for size, usual in ((one.carried, steady.carried), (one.sent, steady.sent))
        )
        model = {None: "none", steady.model: "the same"}.get(one.model, "ANOTHER")
        rows.append([name, f"{one.seconds:.0f}", str(one.drops), str(one.diffs), *sizes, model])
    print_table(["Link", "Seconds", "Drops", "Diffs", "MB carried", "MB sent", "Model"], rows)
    return any(
        one.model != steady.model or one.sent > (1 + MOST_EXTRA) * steady.sent
        for one in outcomes[:3]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drop-every", type=float, metavar="SECONDS")
    parser.add_argument("--beside", type=Path, help="another tree, to run for ten minutes")
    arguments = parser.parse_args()
    if arguments.drop_every:
        return with_drops(arguments.drop_every, arguments.beside)
    return with_an_outage()


if __name__ == "__main__":
    sys.exit(main())
