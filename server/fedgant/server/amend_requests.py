"""Amending a run, whether or not its coordinator is running.

Only one process writes to a store, so the command leaves a request in the run folder. The
coordinator takes it or, if there is none, the command does. Either renames it first, so a request
that can still be deleted has certainly not been applied.
"""

import contextlib
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from pydantic import Field, ValidationError

from fedgant.common.config.loader import problems_across
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import write_atomically
from fedgant.server.logic.amendable import amended
from fedgant.server.logic.amendments import problems_with, what_is_new
from fedgant.server.logic.events import AmendingEvent, Event, Record, SettingsAmended
from fedgant.server.logic.state import State
from fedgant.server.storage.folders import RunFolder

ANSWER_SECONDS = 15.0
"""How long a request holds. So one whose command was killed cannot take effect days later."""
POLL_SECONDS = 0.2

_ASKED, _TAKEN, _ANSWERED = ".asked", ".taken", ".answered"
_LEFTOVER_SECONDS = 60.0
_UNCHANGED = "Nothing is changed."


class _Request(Record):
    event: AmendingEvent = Field(discriminator="kind")
    expires: float


def request_amendment(folder: RunFolder, event: AmendingEvent) -> tuple[State, State]:
    """Returns once the event is stored, with the state before and after, or says why it is not."""
    states = folder.store.follow()
    before = next(states)
    # By its name, it comes after the request of a command that was killed a moment ago.
    asked = folder.amend_request(f"{time.time_ns()}{uuid.uuid4().hex}{_ASKED}")
    answer = asked.with_suffix(_ANSWERED)
    request = _Request(event=event, expires=time.time() + ANSWER_SECONDS)
    # Under Docker, root may amend the run of a coordinator that is not root.
    owner = asked.parent.stat().st_uid if os.geteuid() == 0 else None
    try:
        write_atomically(asked, request.model_dump_json().encode(), owner=owner, durable=False)
        while not answer.exists():
            with folder.unless_in_use() as is_free:
                if is_free:
                    take_requests(folder, lambda: next(states), folder.store.append, time.time)
            if not answer.exists():
                _wait_or_give_up(folder, asked, time.time() - request.expires)
        if refusal := answer.read_text():
            raise InputError(refusal)
    finally:
        for file in (asked, answer):
            file.unlink(missing_ok=True)
    return before, next(states)


def _wait_or_give_up(folder: RunFolder, asked: Path, overdue: float) -> None:
    if overdue > 0:
        with contextlib.suppress(FileNotFoundError):
            asked.unlink()
            raise FedgantError(_unanswered(folder))
    if overdue > ANSWER_SECONDS:
        raise FedgantError(
            f"The coordinator of {folder.path} has taken the amendment, and has not said whether "
            "it is stored. See `fedgant status`. It is safe to give this command again."
        )
    time.sleep(POLL_SECONDS)


def _unanswered(folder: RunFolder) -> str:
    return (
        f"{_UNCHANGED} The process that holds {folder.path} has not answered within "
        f"{ANSWER_SECONDS:g}s. If that is the coordinator of an older fedgant, which takes no "
        "amendments, end it with Ctrl-C, give this command again, and resume with this fedgant. "
        "If it is suspended, or is another command such as `fedgant score`, try again later."
    )


def take_requests(
    folder: RunFolder,
    state: Callable[[], State],
    record: Callable[[Event], None],
    now: Callable[[], float],
) -> None:
    """Answers each request. It is for the one process that may write to the store."""
    # One that a killed process had taken comes first, since it may be stored already.
    for file in sorted(folder.amend_requests(), key=lambda file: file.suffix != _TAKEN):
        try:
            if file.suffix not in (_ASKED, _TAKEN):
                # An answer or half a request, which a killed command has left.
                if file.stat().st_mtime < time.time() - _LEFTOVER_SECONDS:
                    file.unlink()
                continue
            file.replace(taken := file.with_suffix(_TAKEN))
        except FileNotFoundError:
            continue
        try:
            if event := _due(folder, taken, state()):
                record(event.model_copy(update={"at": now()}))
            refusal = ""
        except InputError as error:
            refusal = str(error)
        write_atomically(taken.with_suffix(_ANSWERED), refusal.encode(), durable=False)
        taken.unlink()


def _due(folder: RunFolder, file: Path, state: State) -> AmendingEvent | None:
    """The event to store, or None if the run is as asked already."""
    try:
        request = _Request.model_validate_json(file.read_bytes())
    except ValidationError:
        raise InputError(
            f"{_UNCHANGED} The coordinator cannot read the request. Use its version of fedgant."
        ) from None
    if not (event := what_is_new(state, request.event)):
        return None
    if time.time() > request.expires:
        raise InputError(_unanswered(folder))
    found = problems_with(state, event)
    if not found and isinstance(event, SettingsAmended):
        # A later release may tighten these, so they are no part of the rules that `verify` repeats.
        known = {*problems_across(state.settings)}
        found = [
            p for p in problems_across(amended(state.settings, event.values)) if p not in known
        ]
    if found:
        raise InputError("\n  ".join([f"The run in {folder.path} is not amended:", *found]))
    return event
