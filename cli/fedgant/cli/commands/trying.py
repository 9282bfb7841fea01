"""The commands that work on this machine's images, with no coordinator."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.arguments import Device, Model
from fedgant.cli.exits import plain_errors


def predict(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A run folder, an export, or a client's state folder."),
    ],
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Image files, or folders of them.")
    ],
    model: Model = None,
    device: Device = "auto",
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="Show the N likeliest classes of each image.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Label images with a run's final model."""
    with plain_errors():
        from fedgant.cli.predicting import show_predictions

        show_predictions(folder, images, model, device, top, as_json)


COMMANDS = (predict,)
