"""How a command ends: one message and an exit code, never a traceback."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedgant.common.errors import explained
from fedgant.common.wording import printable


@contextmanager
def plain_errors() -> Iterator[None]:
    # `docker stop` and `kill` end a command as Ctrl-C does, also when it runs in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # Python would otherwise spend its last second collecting torch's objects.
    atexit.register(gc.freeze)
    try:
        yield
    except KeyboardInterrupt:
        _exit("Stopped.", 1)
    except BrokenPipeError:
        sys.exit(1)
    except Exception as error:
        if not (known := explained(error)):
            raise
        _exit(f"Error: {known}", known.exit_code)


def _exit(message: str, code: int) -> None:
    print(printable(message), file=sys.stderr)
    sys.exit(code)
