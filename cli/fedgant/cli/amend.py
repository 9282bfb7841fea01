"""`fedgant amend`, and `revoke` for a client without an invite. Both work on a run folder."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedgant.cli.output.suggestions import amend_line
from fedgant.cli.output.terminal import say
from fedgant.common.config.loader import parse_assignment
from fedgant.common.documents.amendment import (
    AMENDABLE,
    QUORUM,
    ROUNDS,
    SEATS,
    TIMEOUTS,
    Change,
)
from fedgant.common.errors import InputError
from fedgant.common.limits import max_plaintext_calls
from fedgant.common.text import counted, format_duration, listed
from fedgant.server.amend_requests import request_amendment
from fedgant.server.logic.amendable import amendable_values, amended
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import ClientReadmitted, ClientRevoked, SettingsAmended
from fedgant.server.logic.state import State
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.lookup import folder_to_manage
from fedgant.server.storage.serve_command import ServeCommand


def amend_run(path: Path, assignments: Sequence[str]) -> None:
    if not assignments:
        raise InputError(
            f"Say what to change, as in --set {QUORUM}=2. The keys are {listed(AMENDABLE)}."
        )
    folder = folder_to_manage(path)
    if not folder.holds_run:
        raise InputError(
            f"There is no run in {folder.path}. Give the coordinator's run folder or, before the "
            "run has started, change its config."
        )
    given = dict(map(parse_assignment, assignments))
    parsed = amendable_values(amended(folder.store.load().settings, given))
    if SEATS in given:
        _refuse_own_clients(folder, "has a seat for each of its own clients")
    event = SettingsAmended(values={key: parsed[key] for key in given}, at=time.time())
    before, after = request_amendment(folder, event)
    was = amendable_values(before.settings)
    changes = [
        Change(key=key, before=was[key], after=value)
        for key, value in event.values.items()
        if was[key] != value
    ]
    if not changes:
        say(f"The run in {folder.path} has those settings already.")
        return
    say(f"The run in {folder.path} is amended. You have {listed(c.describe() for c in changes)}.")
    for change in changes:
        for line in _consequences(folder, before, after, change):
            say(line)
    _say_the_quorum(folder, before, after)
    _say_how_to_go_on(folder, after)


def shut_out(folder: RunFolder, name: str) -> None:
    _refuse_own_clients(folder, "needs all of its own clients")
    before, after = request_amendment(folder, ClientRevoked(name=name, at=time.time()))
    if name in before.revoked:
        say(f"{name} is shut out already.")
        return
    say(f"{name} is shut out of the run in {folder.path}, and so are its calls in flight.")
    say_what_it_costs(after, name)
    say(
        "Without invites, it could still read the status, or take a free seat under another name "
        "and with other data. --undo lets it back in."
    )
    _say_the_quorum(folder, before, after)
    _say_how_to_go_on(folder, after)


def readmit(path: Path, name: str) -> None:
    folder = folder_to_manage(path)
    if any(invitee.name == name for invitee in folder.invite_list.invitees()):
        raise InputError(
            f"{name} is an invited name. If its invite is revoked, a new one from `fedgant invite` "
            "gives it its seat back."
        )
    if not folder.holds_run:
        raise InputError(f"There is no run in {folder.path}. Give the coordinator's run folder.")
    before, after = request_amendment(folder, ClientReadmitted(name=name, at=time.time()))
    if name not in before.revoked:
        say(f"{name} is not shut out.")
        return
    say(f"{name} has its seat back, and joins with the same command as before.")
    _say_the_quorum(folder, before, after)
    _say_how_to_go_on(folder, after)


def say_what_it_costs(state: State, name: str) -> None:
    if state.settings.scoring.enabled and not state.scores:
        say(
            f"Its accepted diffs stay. Each round that picks {name} from now on counts as missed, "
            "and lowers its pay. The report says so to every member."
        )


def warn_of_lost_quorum(folder: RunFolder, state: State, attendance: Attendance) -> None:
    left, quorum = attendance.seats_left(state), attendance.quorum(state)
    if left >= quorum or state.has_all_rounds:
        return
    ways = "Invite again" if attendance.withdrawn else "Let a client back in"
    if left and not state.settings.privacy.secure_aggregation:
        ways += f", stop, or run: {amend_line(folder.path, {QUORUM: left})}"
    else:
        ways += ", or stop."
    say(f"A round needs {quorum}, and cannot get them now. {ways}", "yellow")


def _refuse_own_clients(folder: RunFolder, why: str) -> None:
    if (note := ServeCommand.read(folder.serving)) and not note.listen:
        raise InputError(
            f"{folder.path} belongs to `fedgant run`, which {why}. For other clients, start a new "
            "run."
        )


def _consequences(folder: RunFolder, before: State, state: State, change: Change) -> Iterator[str]:
    scoring, plan, new = state.settings.scoring, state.charter.plan, change.after or 0
    if change.key in TIMEOUTS and change.is_lower:
        yield f"A wait that is open now ends within {format_duration(new)}."
        if scoring.enabled:
            yield "A client that misses the shorter time loses pay, and the report then says why."
    if change.key == QUORUM and new == 1:
        yield "From a round with one diff, the other clients can work out that client's diff."
    if change.key == ROUNDS and new != plan.rounds:
        if plan.training.lr_schedule != "constant":
            then = "so it ends above" if new < plan.rounds else "and then stays at"
            yield (
                f"The learning rate keeps its schedule of {counted(plan.rounds, 'round')}, {then} "
                "its final value."
            )
        if scoring.retrains and state.bundle_rounds:
            yield f"The shares are still measured by training for {counted(plan.rounds, 'round')}."
    if change.key == SEATS:
        yield from _on_seats(folder, before, state, change)


def _on_seats(folder: RunFolder, before: State, state: State, change: Change) -> Iterator[str]:
    scoring, seats = state.settings.scoring, state.settings.federation.clients
    if change.is_lower:
        if unused := max(len(state.charter.shard_sizes) - seats, 0):
            yield f"The shards stay as they are, so nobody trains on {counted(unused, 'shard')}."
        if len(state.clients) + len(invited := _attendance(folder, state).unseated(state)) > seats:
            yield f"Not all of the invited fit: {listed(invited)}. Whoever comes last is refused."
        return
    if state.rounds and scoring.retrains:
        yield "A client that joins now is paid only for the rounds that begin after that."
    elif state.rounds and scoring.enabled:
        yield (
            "The auditions are over, so a client that joins now trains, but gets no score. "
            + (
                "It has a part only in scoring.base, which lowers the others' parts."
                if scoring.base
                else "It gets no payout."
            )
        )
    # Each client keeps two calls open.
    if folder.is_in_use() and 2 * seats > max_plaintext_calls(before.settings.federation.clients):
        yield "Restart the coordinator, so that it takes the connections of so many clients."


def _attendance(folder: RunFolder, state: State) -> Attendance:
    return folder.invite_list.attendance(connected=None).under(state)


def _say_the_quorum(folder: RunFolder, before: State, after: State) -> None:
    """A quorum that is a majority moves with the seats."""
    was, attendance = _attendance(folder, before).quorum(before), _attendance(folder, after)
    quorum = attendance.quorum(after)
    if quorum != was and not (after.settings.federation.quorum or after.has_all_rounds):
        say(f"A round now needs {counted(quorum, 'diff')}.")
    if attendance.seats_left(after) < quorum:
        warn_of_lost_quorum(folder, after, attendance)
    elif after.rounds and not after.has_all_rounds and attendance.members(after) < quorum:
        say("Fewer clients than that take part, so a round fails unless more join.", "yellow")


def _say_how_to_go_on(folder: RunFolder, state: State) -> None:
    if state.failure or not folder.is_in_use():
        say("No coordinator is at work on it. The command that started the run resumes it.")
