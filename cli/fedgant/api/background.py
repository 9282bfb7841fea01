"""A coordinator on a thread of its own, since a notebook's thread already has an event loop."""

import asyncio
import contextlib
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from threading import Thread

from fedgant.cli.hosting.jobs import Job
from fedgant.common.errors import FedgantError


class Background:
    def __init__(self, hosted: AbstractContextManager[Job]) -> None:
        """Sets the run up on the caller's thread, where it can be interrupted."""
        self._claim, self._runner = ExitStack(), asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._job = self._claim.enter_context(hosted)
        self.folder = self._job.folder.absolute()
        self.outcome = Future[None]()
        self._loop = self._runner.get_loop()
        self._task = self._loop.create_task(self._job.carry_out())
        Thread(target=self._work, name="coordinator", daemon=True).start()

    def close(self) -> None:
        # The loop is closed once the job has ended.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._task.cancel)
        self.outcome.exception()

    def _work(self) -> None:
        try:
            with self._claim, self._runner:
                self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            self.outcome.set_exception(FedgantError("The coordinator was closed before the end."))
        except BaseException as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(None)
