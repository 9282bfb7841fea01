"""How a command ends: one message and an exit code, never a traceback."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fedgant.common.errors import FedgantError, is_disk_full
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
    except FedgantError as error:
        _exit(f"Error: {error}", error.exit_code)
    except BrokenPipeError:
        sys.exit(1)
    except OSError as error:
        if is_disk_full(error):
            where = f", so {error.filename} cannot be written" if error.filename else ""
            advice = "Nothing is lost. Free some space, and run the same command again."
            _exit(f"Error: The disk is full{where}. {advice}", 1)
        _exit(f"Error: {error}", 1)


def _exit(message: str, code: int) -> None:
    print(printable(message), file=sys.stderr)
    sys.exit(code)
