"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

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
