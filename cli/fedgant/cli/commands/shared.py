"""What all commands share: common arguments, and ending with a message, never a traceback."""

import atexit
import gc
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedgant.common import logs
from fedgant.common.errors import explained
from fedgant.common.text import printable

Config = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG]", help="A YAML or JSON file. Without one, the demo runs."),
]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="The run folder. An unfinished run in it is resumed. Default: one under --runs.",
    ),
]
Runs = Annotated[
    Path, typer.Option(metavar="DIR", help="Where run folders are made and found, without --out.")
]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting. May be repeated."),
]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda, cuda:N or mps.")]
Metrics = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Serve Prometheus's metrics there, to anyone who asks."),
]
Model = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your copy of the run's own model.")
]
Validations = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="A site's held-out images. One for each --data, in order."),
]
DASHBOARD_ADDRESS = "127.0.0.1:8050"
Managed = Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's run folder.")]
Results = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or an export.")]


@contextmanager
def as_command() -> Iterator[None]:
    """Logs to the terminal, and turns an error into one message and an exit code."""
    # `docker stop` and `kill` end a command as Ctrl-C does, also when it runs in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    # Python would otherwise spend its last second collecting torch's objects.
    atexit.register(gc.freeze)
    try:
        from fedgant.cli.output.terminal import TERMINAL

        with logs.sent_to(TERMINAL):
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
