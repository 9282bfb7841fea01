"""`fedgant report`."""

from pathlib import Path

from fedgant.cli.output.terminal import say
from fedgant.common.errors import InputError
from fedgant.common.text import listed
from fedgant.server.access.signing import sign_report
from fedgant.server.presentation.files import gallery_of, present_again, write_page_or_warn
from fedgant.server.presentation.tensorboard import has_tensorboard, write_events
from fedgant.server.storage.folders import RunFolder


def present_to_client(state: Path) -> None:
    if page := write_page_or_warn(state):
        say(f"To read the report, open {page}")


def present_folder(path: Path) -> None:
    folder = RunFolder(path.parent if path.name == "report.json" else path)
    if not folder.report.is_file():
        advice = "Give a run folder, an export or a client's state folder"
        if folder.holds_run:
            advice = "Finish the run first. Until then, `fedgant compare` plots its rounds so far"
        raise InputError(f"There is no report.json in {folder.path}. {advice}.")
    if folder.holds_run and folder.key_fingerprint.exists():
        sign_report(folder, folder.store.load())
    gallery = gallery_of(folder)
    present_again(folder, gallery)
    written = [file.name for file in folder.presentation if file.exists()]
    if folder.holds_run and has_tensorboard():
        write_events(folder.tensorboard_file, folder.store.load())
        written.append(f"{folder.tensorboard_file.parent.name}/")
    say(f"Wrote {listed(written)}.")
    if gallery and gallery.is_confidential:
        say(
            "This page shows generated images, so it is for the coordinator alone. Make the one "
            f"to hand out with: fedgant export {folder.path} handout"
        )
    say(f"Open {folder.page}", "bold")
