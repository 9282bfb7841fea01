"""A process of `fedgant run`. Its clients' options come as a line of JSON on standard input."""

import os
import sys
import threading

from pydantic import TypeAdapter

from fedgant.client.options import ClientOptions
from fedgant.common.errors import FedgantError

OPTIONS = TypeAdapter(list[ClientOptions])


def _exit_with_parent() -> None:
    # The parent holds the other end of the pipe, which closes even if it is killed.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    clients, code = OPTIONS.validate_json(sys.stdin.buffer.readline()), 0
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from fedgant.client.crew import host

    try:
        host(clients)
    except FedgantError as error:
        print(f"\nError: {error}", file=sys.stderr, flush=True)
        code = error.exit_code
    sys.stdout.flush()
    # Python would wait for the other clients' training.
    os._exit(code)


if __name__ == "__main__":
    main()
