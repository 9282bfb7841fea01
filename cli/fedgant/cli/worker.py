"""One client of `fedgant run`. Its options come as a line of JSON on standard input."""

import os
import sys
import threading

from pydantic import TypeAdapter

from fedgant.cli.exits import plain_errors
from fedgant.cli.terminal import say
from fedgant.client.options import ClientOptions


def _exit_with_parent() -> None:
    # The parent holds the other end of the pipe, which closes even if it is killed.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    options = TypeAdapter(ClientOptions).validate_json(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with plain_errors():
        from fedgant.client.joining import join

        join(options, say)


if __name__ == "__main__":
    main()
