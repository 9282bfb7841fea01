"""The flags of the commands that work on this machine's images, with no coordinator."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.shared import Assignments, Config, Device, Model, Validations, as_command

_Finished = Annotated[
    Path, typer.Argument(metavar="DIR", help="A run folder, an export, or a client's state folder.")
]
_AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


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
    shareable: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH", help="The only images that a site may share. One for each --data."
        ),
    ] = None,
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
    privacy_page: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The page for a privacy officer. Default: fedgant-privacy.html."
        ),
    ] = None,
) -> None:
    """Try a config, a model and data, and show what would leave this machine."""
    with as_command():
        from fedgant.cli.check.command import CheckOptions, run_check

        sites, held_out = data or [], validation or []
        run_check(
            CheckOptions(
                config,
                assignments or [],
                sites,
                model,
                device,
                name,
                save_samples,
                held_out,
                shareable or [],
                privacy_page,
            )
        )


def predict(
    folder: _Finished,
    images: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="IMAGE...", help="Image files, or data in any form, with or without labels."
        ),
    ] = None,
    data: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="The same as IMAGE. May be repeated.")
    ] = None,
    model: Model = None,
    device: Device = "auto",
    top: Annotated[
        int, typer.Option(metavar="N", min=1, help="Show the N likeliest classes of each image.")
    ] = 1,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="P",
            help="Answer the second of two classes, or any of multi-label data, from this "
            "probability.",
        ),
    ] = None,
    sensitivity: Annotated[
        float | None,
        typer.Option(metavar="S", help="Use the report's threshold for 0.8, 0.9, 0.95 or 0.99."),
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option(
            "--csv", metavar="FILE", help="Write the answers to a .csv file, or - to print."
        ),
    ] = None,
    as_json: _AsJson = False,
) -> None:
    """Label images with a run's final model."""
    with as_command():
        from fedgant.cli.predict import PredictOptions, show_predictions

        given = [*(images or []), *(data or [])]
        options = PredictOptions(folder, given, model, device, threshold, sensitivity)
        show_predictions(options, top, as_json, table)


def evaluate(
    folder: _Finished,
    data: Annotated[
        Path,
        typer.Option(metavar="PATH", help="Labelled images that the model was not trained on."),
    ],
    model: Model = None,
    device: Device = "auto",
    as_json: _AsJson = False,
) -> None:
    """Test a run's final model on labelled images."""
    with as_command():
        from fedgant.cli.evaluate import show_evaluation

        show_evaluation(folder, data, model, device, as_json)


COMMANDS = (check, predict, evaluate)
