"""The client's current task, kept fresh by a thread whose calls are also the heartbeat."""

import threading

from fedgant.client.connection import Connection
from fedgant.client.retrying import SupersededError
from fedgant.proto import coordinator_pb2 as pb


class TaskFeed:
    """Runs until the connection is closed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._task = pb.Task()
        self._error: Exception | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._follow, name="heartbeat", daemon=True).start()

    def next_after(self, finished: pb.Task) -> pb.Task:
        with self._changed:
            self._changed.wait_for(lambda: self._error or self._task != finished)
            if self._error:
                raise self._error
            return self._task

    def stays(self, task: pb.Task, seconds: float) -> bool:
        """Waits that long for the task to change."""
        with self._changed:
            return not self._changed.wait_for(lambda: self._error or self._task != task, seconds)

    def check_current(self, task: pb.Task) -> None:
        if self._error:
            raise self._error
        if self._task != task:
            raise SupersededError

    def _follow(self) -> None:
        while not self._error:
            try:
                self._task = self._connection.next_task(self._task)
            except Exception as error:
                self._error = error
            with self._changed:
                self._changed.notify_all()
