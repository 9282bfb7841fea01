"""Many clients in one process. Each has its own thread, connection, state folder and log."""

import contextlib
import queue
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fedgant.client.bench import Bench
from fedgant.client.joining import join
from fedgant.client.options import ClientOptions
from fedgant.client.participant import RunFailedError
from fedgant.common.errors import FedgantError, InputError, explained
from fedgant.common.files import allow_many_open_files
from fedgant.common.wording import printable


def host(clients: Sequence[ClientOptions]) -> None:
    """Returns once all have ended. Raises as soon as one cannot go on, and leaves the rest be."""
    allow_many_open_files()
    bench = Bench(ThreadPoolExecutor(1, "trainer"))
    endings = queue.SimpleQueue[FedgantError | None]()

    def take_part(options: ClientOptions) -> None:
        endings.put(_take_part(options, bench))

    for options in clients:
        threading.Thread(target=take_part, args=[options], daemon=True).start()
    for _ in clients:
        if error := endings.get():
            raise error


def _take_part(options: ClientOptions, bench: Bench) -> FedgantError | None:
    assert options.state
    log = options.state / "client.log"
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        join(options, lambda line: _write(log, line), bench)
    except RunFailedError as error:
        # The coordinator tells the user, and the other clients have yet to hear.
        _write(log, f"Error: {error}")
    # An error that ended this thread alone would leave the run waiting.
    except BaseException as error:
        known = explained(error)
        _write(log, f"Error: {known}" if known else traceback.format_exc())
        kind = InputError if isinstance(error, InputError) else FedgantError
        return kind(f"The client {options.name} stopped (see {log}): {known or repr(error)}")
    return None


def _write(log: Path, text: str) -> None:
    with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
        print(printable(text), file=file)
