"""The real `fedgant` command, in processes that end with the test."""

import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.faults import processes
from fedgant.cli.workers import backends
from fedgant.server.scoring.gant import test_set

FEDGANT = str(Path(sys.executable).with_name("fedgant"))
PATIENCE = 180
FEW_TEST_IMAGES = 450

QUICK = {
    "data.limit": 240,
    "data.partition": "iid",
    "federation.clients": 2,
    "federation.rounds": 2,
    "audition.epochs": 4,
    "scoring.gant.steps": 5,
}
# Long enough for the model to beat chance, so that the scores mean something.
LEARNING = QUICK | {"federation.rounds": 12, "training.batch_size": 8}


def flags(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def eventually(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return result


def await_output(command, pattern):
    def found():
        ended = command.code is not None
        match = re.search(pattern, command.output)
        assert match or not ended, command.output
        return match

    return eventually(found)


def fedgant(*arguments, code=0, **options):
    """Runs to the end, and gives all that it printed. `options` for Popen start it afresh."""
    if options:
        with started(*arguments, **options) as command:
            return command.finish(code)
    with tempfile.TemporaryDirectory() as logs:
        return forked(Path.cwd(), Path(logs, "command"), arguments).finish(code)


def forked(folder, title, arguments):
    """Starts a command in a fork of a process that has done its imports, in a session of its own.

    Unless it is given --workers, it takes two shortcuts. The clients of `run` are threads, which
    need not import torch again, and the generated test set is small.
    """
    is_whole = any(str(word).startswith("--workers") for word in arguments)
    prepare = functools.partial(_prepare, dict(os.environ), None if is_whole else shortcuts())
    return processes.Command(folder, title, arguments, prepare).start()


def _prepare(environment, then):
    os.setsid()
    os.environ.update(environment)
    if then:
        then()


def shortcuts(then=None):
    """What a forked process calls first, to take those shortcuts."""
    return functools.partial(_take_shortcuts, then)


def _take_shortcuts(then):
    backends.LocalWorkers = lambda _: backends.InProcessWorker()
    test_set._SMALL_IMAGES = FEW_TEST_IMAGES
    if then:
        then()


def family(command):
    """The live processes that a forked command started, and itself."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,stat="], text=True)
    found = []
    for pid, stat in map(str.split, table.splitlines()):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(int(pid)) == command.pid and not stat.startswith("Z"):
                found.append(int(pid))
    return found


@contextlib.contextmanager
def started(*arguments, program=FEDGANT, **options):
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(
            [program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            **options,
        )
        try:
            yield Command(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


class Command:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        return self._log.read_text()

    @property
    def code(self):
        return self.process.poll()

    def expect(self, pattern):
        return await_output(self, pattern)

    def finish(self, code=0):
        assert self.process.wait(PATIENCE) == code, self.output
        assert "Traceback" not in self.output, self.output
        return self.output
