"""Where the lines of Python's `logging` go, and the form that they take.

One process can hold a coordinator and many clients, each with a log of its own. So each module logs
to its `get_logger`, and a record goes to the handlers of the context that it was made in.
A new thread keeps its maker's context only through `in_this_context`.
"""

import contextvars
import functools
import json
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fedgant.common.files import close_to_others, for_owner_alone
from fedgant.common.text import printable

Result = TypeVar("Result")


@dataclass
class LogContext:
    """Where log records go for now, and the round and client that they are stamped with."""

    handlers: tuple[logging.Handler, ...] = ()
    round: int | None = None
    """Once it is set, each line says when, in which round, and for which client."""
    client: str | None = None


_CONTEXT = contextvars.ContextVar[LogContext]("log")


def current() -> LogContext:
    return _CONTEXT.get(LogContext())


@contextmanager
def sent_to(*handlers: logging.Handler) -> Iterator[LogContext]:
    """Sends the block's log records to these handlers alone. With none, they are dropped."""
    token = _CONTEXT.set(context := LogContext(handlers))
    try:
        yield context
    finally:
        _CONTEXT.reset(token)


def in_this_context(work: Callable[[], Result]) -> Callable[[], Result]:
    """Wraps `work` so that on another thread it logs where this thread does."""
    return functools.partial(contextvars.copy_context().run, work)


def log_line(round_number: int, client: str | None, text: str) -> str:
    """Formats a log line, for the coordinator or a client.

    Round 0 is everything before round 1, and `-` is no client in particular.
    """
    name = client or "-"
    if client and not re.fullmatch(r"\w[\w.-]*", client):
        name = json.dumps(client, ensure_ascii=False)
    stamp = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    text = " ".join(line.strip() for line in text.splitlines())
    return printable(f"{stamp} round={round_number} client={name} {text}")


class LineHandler(logging.Handler):
    """A handler that formats a record as its context says."""

    def format(self, record: logging.LogRecord) -> str:
        context, text = current(), record.getMessage()
        if context.round is None:
            return printable(text)
        return log_line(context.round, context.client, text)


class LogFile(LineHandler):
    """Appends to a file, which it does not hold open, since one process may have a thousand."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        close_to_others([path])

    def emit(self, record: logging.LogRecord) -> None:
        # A full disk must not undo what has just been committed.
        with (
            suppress(OSError),
            open(self._path, "a", encoding="utf-8", opener=for_owner_alone) as file,
        ):
            print(self.format(record), file=file)


class _ContextLogger(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:  # noqa: N802
        return level >= logging.INFO

    def callHandlers(self, record: logging.LogRecord) -> None:  # noqa: N802
        for handler in current().handlers:
            handler.handle(record)


def get_logger(module: str) -> logging.Logger:
    """Makes a module's logger, which sends each record to the handlers of the current context.

    It is outside `logging`'s shared tree. Otherwise a user's `dictConfig` or `logging.disable`
    would silence the run's log, and the notice of what a client is about to send.
    """
    return _ContextLogger(module)
