"""The command that starts a client."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.arguments import (
    Device,
    Model,
)
from fedgant.cli.exits import plain_errors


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
            help="A folder with one subfolder of images per class, an .npz or .csv file, or "
            "MODULE:FUNCTION for a torch Dataset. Default: lease a shard of the run's data set.",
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
        from fedgant.cli.output.terminal import say
        from fedgant.client.options import ClientOptions
        from fedgant.common.durations import parse_duration
        from fedgant.common.errors import InputError
        from fedgant.common.wire.dialling import Destination

        try:
            seconds = parse_duration(wait)
        except ValueError as error:
            raise InputError(f"--wait: {error}.") from None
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
        from fedgant.cli.report import present_to_client
        from fedgant.client import joining

        joining.join(replace(options, on_results=present_to_client), say)


COMMANDS = (join,)
