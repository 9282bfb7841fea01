"""`fedgant revoke`, which works on a run folder, served or not."""

from pathlib import Path

from fedgant.cli.output.terminal import say
from fedgant.server.access import inviting
from fedgant.server.storage.finding import folder_to_manage


def revoke_invite(path: Path, name: str) -> None:
    folder = folder_to_manage(path)
    inviting.revoke(folder, name)
    say(f"The invite of {name} no longer works, not even for a call in flight.")
    if not (folder.holds_run and name in (state := folder.store.load()).clients):
        return
    say("Its accepted diffs stay. A new invite under the same name gives it its seat back.")
    attendance = folder.roster.attendance(connected=None)
    if attendance.seats_left(state) < (quorum := attendance.quorum(state)):
        say(f"A round needs {quorum}, and cannot get them now. Invite again, or stop.", "yellow")
