"""The flags of the commands that follow and steer a run."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.shared import DASHBOARD_ADDRESS, Managed, as_command

_WHEN = "A duration (30d), a day in UTC (2031-03-01), a time with its zone, or never."


_Target = Annotated[
    str,
    typer.Argument(
        metavar="ADDRESS|INVITE|DIR",
        help="A coordinator's HOST:PORT, an invite, a run folder, or a folder of runs.",
    ),
]
_LOCAL_COORDINATOR = "127.0.0.1:50051"


def status(
    target: _Target = _LOCAL_COORDINATOR,
    round_number: Annotated[
        int | None, typer.Option("--round", metavar="N", min=1, help="Show one round in full.")
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow the run, or the round, until it ends.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, one object a line.")
    ] = False,
) -> None:
    """Show a run's rounds and scores."""
    with as_command():
        from fedgant.cli.status import show_status

        show_status(target, round_number, watch, as_json)


def dashboard(
    target: _Target = _LOCAL_COORDINATOR,
    listen: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="Where to serve the page. It has no password."),
    ] = DASHBOARD_ADDRESS,
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--allow-host", metavar="NAME", help="Also answer under this name. May be repeated."
        ),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Your client's state folder, for its copy of the report."),
    ] = None,
    exit_when_done: Annotated[
        bool, typer.Option("--exit-when-done", help="End when the run is done or has failed.")
    ] = False,
) -> None:
    """Show a run as a live, read-only web page."""
    with as_command():
        from fedgant.cli.dashboard.command import show_dashboard

        show_dashboard(target, listen, hosts or [], state, exit_when_done)


def invite(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="The run folder, which need not exist yet.")
    ],
    name: Annotated[str, typer.Argument(metavar="NAME", help="Who the invite is for.")],
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The coordinator, as the other host dials it.")
    ],
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: NAME.invite.")
    ] = None,
    read_only: Annotated[
        bool, typer.Option("--read-only", help="For watching the status, and not for joining.")
    ] = False,
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Before the run starts: its config, for the lines printed."
        ),
    ] = None,
    tls_ca: Annotated[
        str | None,
        typer.Option(metavar="FILE|public", help="The authority that signed your own certificate."),
    ] = None,
    upstream: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="If a reverse proxy ends TLS at --address: the coordinator, as that dials it.",
        ),
    ] = None,
    expires: Annotated[
        str, typer.Option(metavar="WHEN", help=f"When it stops working. {_WHEN}")
    ] = "never",
) -> None:
    """Write the one file that a remote host needs to join."""
    with as_command():
        from fedgant.cli.invite import InviteOptions, write_invite
        from fedgant.common.expiry import parse_expiry
        from fedgant.common.wire.network import Address

        options = InviteOptions(
            name,
            Address.parse(address),
            output,
            read_only,
            config,
            tls_ca,
            parse_expiry(expires),
            Address.parse(upstream) if upstream else None,
        )
        write_invite(folder, options)


def renew(
    folder: Managed,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Whose invite it is.")],
    expires: Annotated[str, typer.Option(metavar="WHEN", help=_WHEN)],
) -> None:
    """Change when an invite expires. Its holder keeps the same file."""
    with as_command():
        from fedgant.cli.invite import renew_invite
        from fedgant.common.expiry import parse_expiry

        renew_invite(folder, name, parse_expiry(expires))


def revoke(
    folder: Managed,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A client, or an invited watcher.")],
    undo: Annotated[
        bool, typer.Option("--undo", help="Let a client without an invite back in.")
    ] = False,
) -> None:
    """Withdraw an invite, or shut out a client that has none, at once."""
    with as_command():
        from fedgant.cli.amend import readmit
        from fedgant.cli.invite import revoke_invite

        (readmit if undo else revoke_invite)(folder, name)


def amend(
    folder: Managed,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="One of federation.quorum, federation.round_timeout, audition.timeout, "
            "federation.clients and federation.rounds. May be repeated.",
        ),
    ] = None,
) -> None:
    """Change the quorum, deadlines, seats or rounds of a live or stopped run."""
    with as_command():
        from fedgant.cli.amend import amend_run

        amend_run(folder, assignments or [])


def stop(
    folder: Managed,
    now: Annotated[
        bool, typer.Option("--now", help="Drop the round in progress, and end with the one before.")
    ] = False,
) -> None:
    """End a run after this round, and then score it."""
    with as_command():
        from fedgant.cli.stop import stop_run

        stop_run(folder, now)


COMMANDS = (status, dashboard, invite, renew, revoke, amend, stop)
