"""The real `fedgant` command, in processes that end with the test."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FEDGANT = str(Path(sys.executable).with_name("fedgant"))
PATIENCE = 180

QUICK = {
    "data.limit": 240,
    "data.partition": "iid",
    "federation.clients": 2,
    "federation.rounds": 2,
    "audition.epochs": 4,
    "scoring.gant.steps": 20,
}
# Long enough for the model and the generator to beat chance, so that the scores mean something.
LEARNING = QUICK | {"federation.rounds": 12, "training.batch_size": 8, "scoring.gant.steps": 100}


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


def fedgant(*arguments, code=0, program=FEDGANT, **options):
    """Runs to the end, and gives all that it printed."""
    with started(*arguments, program=program, **options) as command:
        return command.finish(code)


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

    def family(self):
        """The live processes that this one started, and itself."""
        table = subprocess.check_output(["ps", "-A", "-o", "pid=,stat="], text=True)
        found = []
        for pid, stat in map(str.split, table.splitlines()):
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(int(pid)) == self.process.pid and not stat.startswith("Z"):
                    found.append(int(pid))
        return found
