"""A process of `fedgant run`. Its clients' options come from its parent, on standard input."""

import os
import pickle
import sys
import threading

from fedgant.common.errors import FedgantError
from fedgant.common.process import keep_freed_memory


def _exit_with_parent() -> None:
    # The parent holds the other end of the pipe, which closes even if it is killed.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    clients, code = pickle.load(sys.stdin.buffer), 0
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    from fedgant.client.client_pool import ClientPool

    keep_freed_memory()
    try:
        ClientPool(clients).wait()
    except FedgantError as error:
        print(f"\nError: {error}", file=sys.stderr, flush=True)
        code = error.exit_code
    sys.stdout.flush()
    # Python would wait for the other clients' training.
    os._exit(code)


if __name__ == "__main__":
    main()
