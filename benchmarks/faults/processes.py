"""`fedgant` commands as real processes that start quickly.

Each is forked from one process that has imported torch, and has opened nothing. Starting afresh
would spend nearly all of a small run on imports, and so would the kills.
"""

import gc
import multiprocessing
import os
import sys

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "fedgant.cli.main",
        "fedgant.cli.hosting.runner",
        "fedgant.cli.hosting.jobs",
        "fedgant.cli.report",
        "fedgant.cli.score",
        "fedgant.cli.verify",
        "fedgant.server.presentation.plots",
        "matplotlib.backends.backend_agg",
        "tensorboard.compat.proto.event_pb2",
        "tensorboard.summary.writer.record_writer",
        "torch._dynamo",
    ]
)


class Command:
    """One command line, which can be killed and run again. Its log grows across runs."""

    def __init__(self, folder, title, arguments, prepare=None):
        self.title, self.log = title, folder / f"{title}.log"
        self._setup = folder, self.log, list(map(str, arguments)), prepare
        self._process = None

    def start(self):
        self._process = FORKS.Process(target=_run, args=self._setup, daemon=True)
        self._process.start()
        return self

    @property
    def pid(self):
        return self._process.pid

    @property
    def code(self):
        """None while it runs, and minus the signal if it was killed."""
        return self._process.exitcode

    @property
    def output(self):
        return self.log.read_text() if self.log.exists() else ""

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.join()

    def finish(self, code=0, patience=180):
        """Gives all that it printed."""
        self._process.join(patience)
        self.kill()
        if self.code != code or "Traceback" in self.output:
            raise AssertionError(f"{self.title} ended with {self.code}:\n{self.output}")
        return self.output


def _run(folder, log, arguments, prepare):
    # A collection would copy every page of the parent's objects.
    gc.freeze()
    os.chdir(folder)
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare()
    from fedgant.cli.main import app

    app(arguments, prog_name="fedgant")
