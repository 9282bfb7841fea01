"""The flags of the commands that show and check a result."""

from pathlib import Path
from typing import Annotated

import typer

from fedgant.cli.commands.shared import Assignments, Device, Model, Results, as_command


def report(
    folder: Annotated[
        Path,
        typer.Argument(metavar="DIR", help="A run folder, an export, or a client's state folder."),
    ],
) -> None:
    """Make report.html, report.xlsx and the curves anew from report.json."""
    with as_command():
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
    with as_command():
        from fedgant.cli.compare import compare_runs

        compare_runs(folders, output, label or [])


def score(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run whose rounds are over.")],
    assignments: Assignments = None,
    model: Model = None,
    device: Device = "auto",
) -> None:
    """Score a run again. The earlier result is kept."""
    with as_command():
        from fedgant.cli.score import score_again

        score_again(folder, assignments or [], model, device)


def verify(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]", help="A run folder, or an export. Without one, only signatures."
        ),
    ] = None,
    receipt: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A client's receipt.json to check. May be repeated."),
    ] = None,
    report: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="DIR", help="A folder with a signed report to compare with. May be repeated."
        ),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(metavar="FINGERPRINT", help="The coordinator's key, which must have signed."),
    ] = None,
    model: Model = None,
) -> None:
    """Recompute a report from its evidence, check the signatures, and name what is wrong."""
    with as_command():
        from fedgant.common.names import check_fingerprint

        check_fingerprint(key, "--key")
        from fedgant.cli.signatures import verify_signatures
        from fedgant.cli.verify import verify_folder

        if folder:
            verify_folder(folder, receipt or [], model, report or [], key)
        else:
            verify_signatures(receipt or [], report or [], key)


def export(
    folder: Results,
    target: Annotated[Path, typer.Argument(metavar="TARGET", help="A new or empty folder.")],
) -> None:
    """Make a copy of the results that is safe to hand out, and that verifies."""
    with as_command():
        from fedgant.cli.verify import export_folder

        export_folder(folder, target)


def purge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A finished run's folder.")],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what would be deleted.")
    ] = False,
) -> None:
    """Delete the clients' images, summaries and models for good. The results still verify."""
    with as_command():
        from fedgant.cli.purge import purge_folder

        purge_folder(folder, dry_run)


COMMANDS = (report, compare, score, verify, export, purge)
