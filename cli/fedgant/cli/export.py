"""`fedgant export`."""

from pathlib import Path

from fedgant.cli.output.terminal import say
from fedgant.cli.verify import verify_result
from fedgant.server.audit import exporting
from fedgant.server.storage.results_folder import ResultsFolder


def export_folder(path: Path, target: Path) -> None:
    exporting.check_target(target)
    verified = verify_result(path, None)
    gallery = exporting.exported_gallery(verified)
    exporting.export(verified, gallery, target)
    if gallery:
        say("The export holds no secret and no client's model.")
        say("Its page shows a few generated images, since no client shared images of its own.")
    else:
        say("The export holds no secret, no image, shared or generated, and no client's model.")
    say(f"The page to read and sign is {ResultsFolder(target).page}")
    say(f"Exported to {target}. Anyone can check it with: fedgant verify {target}", "bold")
