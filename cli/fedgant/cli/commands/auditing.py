"""The commands that check a result."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.arguments import (
    Assignments,
    Device,
    Model,
    Results,
)
from fedgant.cli.exits import plain_errors


def score(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run whose rounds are over.")],
    assignments: Assignments = None,
    model: Model = None,
    device: Device = "auto",
) -> None:
    """Score a run again. The earlier result is kept."""
    with plain_errors():
        from fedgant.cli.score import score_again

        score_again(folder, assignments or [], model, device)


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
        from fedgant.cli.verify import verify_folder

        verify_folder(folder, receipt or [], model)


def export(
    folder: Results,
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="A new or empty folder.")],
) -> None:
    """Make a copy of the results that is safe to hand out, and that verifies."""
    with plain_errors():
        from fedgant.cli.export import export_folder

        export_folder(folder, target)


COMMANDS = (score, verify, export)
