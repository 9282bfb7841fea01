"""The command line. Each command imports its own code, so that --help and status need no torch."""

import gc
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.exits import plain_errors

app = typer.Typer(
    help="Train one image classifier across organisations, and score what each contributed.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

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
Model = Annotated[
    str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your copy of the run's own model.")
]
Managed = Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's run folder.")]
Results = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or an export.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fedgant {version('fedgant')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    config: Config = None,
    out: Out = None,
    runs: Runs = Path("runs"),
    assignments: Assignments = None,
    device: Device = "auto",
    data: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="One client's image folder or .npz. May be repeated."),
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
        from fedgant.cli.hosting import HostOptions, run_with_workers

        options = HostOptions(config, assignments or [], out, runs, device)
        run_with_workers(options, data or [], workers, ray)


@app.command()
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
        from fedgant.cli.hosting import HostOptions, serve_clients
        from fedgant.cli.listening import ListenOptions

        options = HostOptions(config, assignments or [], out, runs, device)
        listen_options = ListenOptions(listen, insecure, listen_tls, tls_cert, tls_key)
        serve_clients(options, listen_options, keep_serving)


@app.command()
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
        typer.Option(
            metavar="FILE|public", help="With `serve --tls-cert`: the authority that signed it."
        ),
    ] = None,
) -> None:
    """Write the one file that a remote host needs to join."""
    with plain_errors():
        from fedgant.cli import inviting
        from fedgant.common.network import Address

        options = inviting.InviteOptions(
            name, Address.parse(address), output, read_only, config, tls_ca
        )
        inviting.invite(folder, options)


@app.command()
def revoke(
    folder: Managed,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Whose invite it is.")],
) -> None:
    """Withdraw an invite, at once."""
    with plain_errors():
        from fedgant.cli import managing

        managing.revoke(folder, name)


@app.command()
def stop(
    folder: Managed,
    now: Annotated[
        bool, typer.Option("--now", help="Drop the round in progress, and end with the one before.")
    ] = False,
) -> None:
    """End a run after this round, and then score it."""
    with plain_errors():
        from fedgant.cli import managing

        managing.stop(folder, now)


@app.command()
def join(
    target: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS|INVITE", help="The coordinator's HOST:PORT, or an invite file."
        ),
    ],
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Default: after the data or the shard."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="A folder with one subfolder of images per class, or an .npz with x and y. "
            "Default: lease a shard of the run's data set.",
        ),
    ] = None,
    data_root: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The folder that holds the run's data set, for a shard."),
    ] = None,
    share_samples: Annotated[
        bool,
        typer.Option("--share-samples", help="Allow a few of your images to be sent for scoring."),
    ] = False,
    max_samples: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Refuse a run that asks for more of your images."),
    ] = None,
    max_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="Refuse a private summary at a higher epsilon. Default: 8."),
    ] = None,
    model: Model = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Epochs a round, in place of the run's.")
    ] = None,
    device: Device = "auto",
    state: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Keeps the summary, receipt and results. Default: under fedgant-client/.",
        ),
    ] = None,
    wait: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for the coordinator to start.")
    ] = "2m",
) -> None:
    """Join a run as one client."""
    with plain_errors():
        from fedgant.cli.terminal import say
        from fedgant.client.options import ClientOptions
        from fedgant.common.dialling import Destination
        from fedgant.common.durations import parse_duration
        from fedgant.common.errors import InputError

        try:
            seconds = parse_duration(wait)
        except ValueError as error:
            raise InputError(f"--wait: {error}.") from None
        if max_epsilon is not None and not max_epsilon >= 0:
            raise InputError(f"--max-epsilon is {max_epsilon}. Give a number from 0 up, such as 2.")
        options = ClientOptions(
            coordinator=Destination.parse(target),
            name=name,
            data=data,
            data_root=data_root,
            share_samples=share_samples,
            max_samples=max_samples,
            max_epsilon=max_epsilon,
            model=model,
            epochs=epochs,
            device=device,
            state=state,
            wait=seconds,
        )
        from fedgant.client import joining

        joining.join(options, say)


@app.command()
def status(
    target: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS|INVITE|DIR",
            help="A coordinator's HOST:PORT, an invite, a run folder, or a folder of runs.",
        ),
    ] = "127.0.0.1:50051",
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
    with plain_errors():
        from fedgant.cli.status import show_status

        show_status(target, round_number, watch, as_json)


@app.command()
def score(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run whose rounds are over.")],
    assignments: Assignments = None,
    model: Model = None,
    device: Device = "auto",
) -> None:
    """Score a run again. The earlier result is kept."""
    with plain_errors():
        from fedgant.cli.rescoring import score_again

        score_again(folder, assignments or [], model, device)


@app.command()
def verify(
    folder: Results,
    receipt: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A client's receipt.json to check. May be repeated."),
    ] = None,
    model: Model = None,
) -> None:
    """Recompute a report from its evidence, and name anything that has changed."""
    with plain_errors():
        from fedgant.cli.auditing import verify_folder

        verify_folder(folder, receipt or [], model)


@app.command()
def export(
    folder: Results,
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="A new or empty folder.")],
) -> None:
    """Make a copy of the results that is safe to hand out, and that verifies."""
    with plain_errors():
        from fedgant.cli.auditing import export_folder

        export_folder(folder, target)


def main() -> None:
    if sys.argv[1:2] == ["status"]:
        # Its imports would spend a tenth of its time in looking for garbage.
        gc.set_threshold(200_000)
    app(prog_name="fedgant")
