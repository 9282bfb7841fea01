"""The flags of the commands that start a run or join one."""

import gc
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.shared import (
    DASHBOARD_ADDRESS,
    Assignments,
    Config,
    Device,
    Metrics,
    Model,
    Out,
    Runs,
    Validations,
    as_command,
)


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
    validation: Validations = None,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Processes that host the clients. Default: as suits the cores."
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Place the workers on this Ray cluster.")
    ] = None,
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Show the run as a web page, until Ctrl-C.")
    ] = False,
    dashboard_listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help=f"The same, but not on {DASHBOARD_ADDRESS}."),
    ] = None,
    metrics: Metrics = None,
) -> None:
    """Run a coordinator and its clients."""
    with as_command():
        from fedgant.cli.hosting.jobs import HostOptions, in_foreground, running
        from fedgant.cli.workers.local_clients import LocalClients, named, paired

        options = HostOptions(config, assignments or [], out, runs, device, metrics=metrics)
        sites = named(data or [])
        clients = LocalClients(sites, validation=paired(sites, validation or []))
        hosted = partial(running, options, clients, workers, ray)
        if dashboard or dashboard_listen:
            from fedgant.cli.dashboard.command import beside_run

            in_foreground(beside_run(dashboard_listen or DASHBOARD_ADDRESS, hosted))
        else:
            in_foreground(hosted())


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
    metrics: Metrics = None,
) -> None:
    """Run a coordinator, for clients to join."""
    with as_command():
        from fedgant.cli.hosting.jobs import HostOptions, in_foreground, serving
        from fedgant.cli.hosting.listeners import ListenOptions

        options = HostOptions(config, assignments or [], out, runs, device, metrics=metrics)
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
    with as_command():
        from fedgant.cli.init import write_config

        write_config(config, data or [], assignments or [])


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
            help="A folder with a subfolder of images per class, a .csv, .npz or .parquet file, or "
            "MODULE:FUNCTION for a torch Dataset. Default: lease a shard of the run's data set.",
        ),
    ] = None,
    validation: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Held-out images to test each round's model on, in any form that --data takes. "
            "Default: the part of --data that the run's evaluation.holdout gives.",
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
    shareable: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Allow only these to be sent: a folder of copies or links, or a text or CSV list "
            "of file names or patient ids. It implies --share-samples.",
        ),
    ] = None,
    share_models: Annotated[
        bool,
        typer.Option(
            "--share-models",
            help="Allow models trained on your data alone to go to other members or, with secure "
            "aggregation, unmasked to the coordinator.",
        ),
    ] = False,
    max_samples: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Refuse a run that asks for more of your images."),
    ] = None,
    max_rounds: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Refuse a run with more rounds, and let nobody add any past N."
        ),
    ] = None,
    max_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="Refuse a private summary at a higher epsilon. Default: 8."),
    ] = None,
    require_epsilon: Annotated[
        float | None,
        typer.Option(
            metavar="E", help="Refuse a run that is not differentially private at this epsilon."
        ),
    ] = None,
    max_total_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="The same for the sum of all private runs on this data."),
    ] = None,
    require_secure_aggregation: Annotated[
        bool,
        typer.Option(
            "--require-secure-aggregation", help="Refuse a run whose coordinator reads each diff."
        ),
    ] = False,
    peers: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Mask only with the members that it lists, each by its line from `fedgant key`. "
            "It implies --require-secure-aggregation.",
        ),
    ] = None,
    withhold_scores: Annotated[
        bool,
        typer.Option("--withhold-scores", help="Send no counts by score of your held-out images."),
    ] = False,
    withhold_activity: Annotated[
        bool,
        typer.Option(
            "--withhold-activity", help="Send no device, speed or progress for the status."
        ),
    ] = False,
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
    states: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Where state folders are made and found, without --state."
        ),
    ] = None,
    coordinator_key: Annotated[
        str | None,
        typer.Option(
            metavar="FINGERPRINT",
            help="Refuse a coordinator that signs with another key. Default: the invite's, or "
            "else the first one seen.",
        ),
    ] = None,
    wait: Annotated[
        str, typer.Option(metavar="DURATION", help="How long to wait for the coordinator to start.")
    ] = "2m",
) -> None:
    """Join a run as one client."""
    with as_command():
        from fedgant.client.options import ClientOptions
        from fedgant.common.errors import InputError
        from fedgant.common.text import parse_duration
        from fedgant.common.wire.channel import Destination

        try:
            seconds = parse_duration(wait)
        except ValueError as error:
            raise InputError(f"--wait: {error}.") from None
        options = ClientOptions(
            coordinator=Destination.parse(target),
            name=name,
            data=data,
            validation=validation,
            data_root=data_root,
            share_samples=share_samples,
            shareable=shareable,
            share_models=share_models,
            max_samples=max_samples,
            max_rounds=max_rounds,
            max_epsilon=max_epsilon,
            require_epsilon=require_epsilon,
            max_total_epsilon=max_total_epsilon,
            require_secure_aggregation=require_secure_aggregation,
            peers=peers,
            withhold_scores=withhold_scores,
            withhold_activity=withhold_activity,
            model=model,
            epochs=epochs,
            device=device,
            state=state,
            states=states,
            coordinator_key=coordinator_key,
            wait=seconds,
        )
        from fedgant.cli.report import present_to_client
        from fedgant.client.join import join as join_run
        from fedgant.common.process import keep_freed_memory

        keep_freed_memory()
        # A full collection would go through all of torch's objects.
        gc.freeze()
        join_run(replace(options, on_results=present_to_client))


def key(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name that this site joins as.")],
) -> None:
    """Print this site's line for the members' --peers file."""
    with as_command():
        from fedgant.client.masking.peers import key_path, line_for, make_site_key

        print(line_for(name, make_site_key(name)))
        typer.echo(
            "Give that line to the other members yourself, and not through the coordinator. Its "
            f"private key is {key_path(name)}",
            err=True,
        )


COMMANDS = (init, run, serve, join, key)
