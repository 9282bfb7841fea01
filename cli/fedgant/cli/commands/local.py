"""The flags of the commands that work on this machine's images, with no coordinator."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.shared import Assignments, Config, Device, Model, Validations, as_command


def check(
    config: Config = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="A site's image folder, .csv, .npz, .parquet or MODULE:FUNCTION. May be repeated.",
        ),
    ] = None,
    validation: Validations = None,
    assignments: Assignments = None,
    model: Model = None,
    device: Device = "auto",
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The client's name, which decides the images it shares."
        ),
    ] = None,
    save_samples: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Write the images that would be shared into a new folder."
        ),
    ] = None,
) -> None:
    """Try a config, a model and data, and show what would leave this machine."""
    with as_command():
        from fedgant.cli.check.command import CheckOptions, run_check

        sites, held_out = data or [], validation or []
        run_check(
            CheckOptions(
                config, assignments or [], sites, model, device, name, save_samples, held_out
            )
        )


def predict(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A run folder, an export, or a client's state folder."),
    ],
    images: Annotated[
        list[Path],
        typer.Argument(metavar="IMAGE...", help="Image files, folders, .csv or .npz files."),
    ],
    model: Model = None,
    device: Device = "auto",
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="Show the N likeliest classes of each image.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Label images with a run's final model."""
    with as_command():
        from fedgant.cli.predict import show_predictions

        show_predictions(folder, images, model, device, top, as_json)


COMMANDS = (check, predict)
