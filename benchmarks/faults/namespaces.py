"""Network namespaces that are joined only to each other. Needs root and iproute2."""

import contextlib
import ctypes
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CLONE_NEWNET = 0x40000000


class Host:
    def __init__(self, title):
        self.title, self._name = title, f"fedgant-{os.getpid()}-{title}"
        self.path = Path("/run/netns", self._name)

    @contextlib.contextmanager
    def existing(self):
        subprocess.check_call(["ip", "netns", "add", self._name])
        try:
            self.ip("link set lo up")
            yield self
        finally:
            subprocess.check_call(["ip", "netns", "delete", self._name])

    def ip(self, command):
        subprocess.check_call(["ip", "-n", self._name, *command.split()])

    def wire_to(self, other, address, other_address):
        self.ip(f"link add to-{other.title} type veth peer to-{self.title} netns {other._name}")
        for host, peer, own in (self, other, address), (other, self, other_address):
            host.ip(f"address add {own} dev to-{peer.title}" + (" nodad" if ":" in own else ""))
            host.ip(f"link set to-{peer.title} up")

    def received(self):
        """The bytes of all packets that have come in from other hosts."""
        links = json.loads(subprocess.check_output(["ip", "-n", self._name, "-j", "-s", "link"]))
        return sum(link["stats64"]["rx"]["bytes"] for link in links if link["ifname"] != "lo")

    def pids(self):
        return list(map(int, subprocess.check_output(["ip", "netns", "pids", self._name]).split()))

    def inside(self, command):
        return ["ip", "netns", "exec", self._name, *map(str, command)]

    def enter(self):
        """Moves the calling thread into the namespace."""
        with self.path.open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "setns")

    def call(self, function, *arguments):
        """On a thread that has entered the namespace. Threads that it starts are in there too."""

        def entered():
            self.enter()
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(entered).result()
