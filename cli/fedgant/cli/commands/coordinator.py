"""The commands that start a coordinator."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.arguments import (
    Assignments,
    Config,
    Device,
    Out,
    Runs,
)
from fedgant.cli.exits import plain_errors


def run(
    config: Config = None,
    out: Out = None,
    runs: Runs = Path("runs"),
    assignments: Assignments = None,
    device: Device = "auto",
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="One client's images, as for `join`. May be repeated."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Processes that host the clients. Default: as suits the cores."
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Place the workers on this Ray cluster.")
    ] = None,
) -> None:
    """Run a coordinator and its clients."""
    with plain_errors():
        from fedgant.cli.hosting.jobs import HostOptions, in_foreground, running
        from fedgant.cli.workers.local_clients import LocalClients, named

        options = HostOptions(config, assignments or [], out, runs, device)
        in_foreground(running(options, LocalClients(named(data or [])), workers, ray))


def serve(
    config: Config = None,
    out: Out = None,
    runs: Runs = Path("runs"),
    assignments: Assignments = None,
    device: Device = "auto",
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="Where to listen. Beyond loopback, only invited callers get in, over TLS.",
        ),
    ] = "127.0.0.1:50051",
    insecure: Annotated[
        bool,
        typer.Option("--insecure", help="Let anyone who reaches --listen in, unencrypted."),
    ] = False,
    listen_tls: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="A second listener, for invited callers."),
    ] = None,
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your own certificate chain, in PEM form.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key.")] = None,
    keep_serving: Annotated[
        bool, typer.Option("--keep-serving", help="Keep answering after the run, until Ctrl-C.")
    ] = False,
) -> None:
    """Run a coordinator, for clients to join."""
    with plain_errors():
        from fedgant.cli.hosting.jobs import HostOptions, in_foreground, serving
        from fedgant.cli.hosting.listening import ListenOptions

        options = HostOptions(config, assignments or [], out, runs, device)
        listen_options = ListenOptions(listen, insecure, listen_tls, tls_cert, tls_key)
        in_foreground(serving(options, listen_options, keep_serving))


def init(
    config: Annotated[Path, typer.Argument(metavar="[FILE]", help="It must be new.")] = Path(
        "fedgant.yaml"
    ),
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="A site's images, to read the classes from. May be repeated."
        ),
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Write a config with every setting explained."""
    with plain_errors():
        from fedgant.cli.init import write_config

        write_config(config, data or [], assignments or [])


COMMANDS = (init, run, serve)
