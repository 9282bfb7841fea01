"""One run on a Ray cluster of two nodes, with a worker killed, beside the same run without Ray.

    sudo .venv/bin/python -m benchmarks.speed.cluster

Each node is a network namespace, wired to the other and to nothing else.
"""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.faults.namespaces import Host
from benchmarks.running import fedgant_command, run_fedgant, scratch_folder
from benchmarks.speed.contenders import started

HEAD, OTHER = "192.0.2.1", "192.0.2.2"
ADDRESS = f"{HEAD}:6379"
_RAY = Path(sys.executable).with_name("ray")
_PATIENCE = 300
_TOKEN = secrets.token_hex()


def _environment():
    direct = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    return direct | {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _TOKEN,
    }


def _kill_all(node):
    while pids := node.pids():
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@contextmanager
def two_nodes():
    """With one CPU each, so that each gets one worker. The second also claims a GPU."""
    with ExitStack() as stack:
        # Ray's sockets need a short path.
        logs = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        head, other = (stack.enter_context(Host(name).existing()) for name in ("head", "other"))
        head.wire_to(other, f"{HEAD}/24", f"{OTHER}/24")
        for node, ip, *role in (
            (head, HEAD, "--head", "--include-dashboard=false", f"--temp-dir={logs}"),
            (other, OTHER, f"--address={ADDRESS}", "--num-gpus=1"),
        ):
            stack.callback(_kill_all, node)
            start = [_RAY, "start", *role, f"--node-ip-address={ip}", "--num-cpus=1"]
            quiet = {"stdout": subprocess.DEVNULL, "env": _environment(), "timeout": _PATIENCE}
            subprocess.run(node.inside(start), check=True, **quiet)
        yield head, other


def workers_on(node):
    def is_worker(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::_work")

    return list(filter(is_worker, node.pids()))


def run_from(head, out, settings, device="cpu"):
    command = fedgant_command("run", out, settings, f"--ray={ADDRESS}", f"--device={device}")
    command = head.inside(["timeout", _PATIENCE, *command])
    return started(command, env=_environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


def run_with_a_kill(head, other, out, settings):
    """The other node's worker is killed after round 1. Gives what the run printed."""
    with run_from(head, out, settings) as run:
        output = ""
        for line in run.stdout:
            output += line
            if line.split()[:2] == ["Round", f"1/{settings['federation.rounds']}"]:
                (worker,) = workers_on(other)
                os.kill(worker, signal.SIGKILL)
        assert not run.wait(), output
    return output


def outcome(folder):
    report = json.loads((folder / "report.json").read_text())
    return (folder / "model.safetensors").read_bytes(), report["clients"]


def main():
    settings = {"federation.clients": 6, "federation.rounds": 8}
    with scratch_folder() as folder:
        with two_nodes() as nodes:
            start = time.monotonic()
            print(run_with_a_kill(*nodes, folder / "ray", settings))
            print(f"On Ray, with a kill: {time.monotonic() - start:.0f} s")
        start = time.monotonic()
        run_fedgant(folder / "here", settings)
        print(f"Without Ray: {time.monotonic() - start:.0f} s")
        is_same = outcome(folder / "ray") == outcome(folder / "here")
        print(f"The models and the scores are {'identical' if is_same else 'DIFFERENT'}")


if __name__ == "__main__":
    main()
