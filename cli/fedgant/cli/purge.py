"""`fedgant purge`."""

from pathlib import Path

from fedgant.cli.output.terminal import say
from fedgant.common.text import counted, listed
from fedgant.server.purging import Purge, purgeable_state
from fedgant.server.storage.folders import RunFolder


def purge_folder(path: Path, is_dry_run: bool) -> None:
    run = RunFolder(path)
    purge = Purge.of(run, purgeable_state(run))
    if purge.is_empty and run.is_purged:
        say(f"{path} is already purged, and nothing is left to delete.")
        return
    lines = [
        f"{kind}: {counted(len(files), 'file')}, {_size(files)}"
        for kind, files in sorted(purge.files.items())
    ]
    lines += [f"The generated images in {run.name_of(result.page)}" for result in purge.pages]
    if not is_dry_run:
        purge.carry_out()
    say(f"This would delete from {path}:" if is_dry_run else f"Deleted from {path}:")
    for line in lines or ["Nothing, since the run has kept no file of a client"]:
        say(f"  - {line}")
    say(
        "The model, the report, evidence/, the store and the logs stay. They hold the clients' "
        "names, counts and figures, and no image."
    )
    _say_what_is_lost(purge)
    if is_dry_run:
        say("Nothing was deleted. To delete it for good, leave out --dry-run.", "bold")
    else:
        say("Purged. Backups and other copies of the folder still hold these files.", "bold")


def _say_what_is_lost(purge: Purge) -> None:
    run = purge.run
    if not purge.state.settings.scoring.enabled:
        return
    say("Without those files, `fedgant score` cannot score the run again.", "yellow")
    if purge.state.tested_auditions():
        say(
            "Nor can `fedgant verify` run the models again. It takes the test images and the "
            "models' answers on trust, as it does for an export.",
            "yellow",
        )
    results = [result.path for result in (run, *run.rescorings()) if result.record.exists()]
    if not results:
        say(
            "An early fedgant wrote this result, and kept no evidence. Unless it is scored again "
            "before it is purged, it can never be verified or exported.",
            "yellow",
        )
    elif run.path not in results:
        say(f"Only {listed(map(str, results))} can be verified and exported, as before.")


def _size(files: list[Path]) -> str:
    size = sum(file.lstat().st_size for file in files)
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:,.1f} kB"
