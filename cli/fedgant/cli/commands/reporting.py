"""The commands that show results."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.exits import plain_errors


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A run folder, an export, or a client's state folder."),
    ],
) -> None:
    """Make report.html, report.xlsx and the curves anew from report.json."""
    with plain_errors():
        from fedgant.cli.report import present_folder

        present_folder(folder)


def compare(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Run folders, finished or not, or exports."),
    ],
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="The figure: a .png, .svg or .pdf file.")
    ] = Path("comparison.png"),
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="In place of a folder's name. Give one for each DIR."),
    ] = None,
) -> None:
    """Plot the accuracy and loss of several runs together, and say how their settings differ."""
    with plain_errors():
        from fedgant.cli.compare import compare_runs

        compare_runs(folders, output, label or [])


COMMANDS = (report, compare)
