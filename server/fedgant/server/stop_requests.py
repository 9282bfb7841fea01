"""Ending a run early, whether or not its coordinator is running."""

from collections.abc import Callable

from fedgant.common.errors import InputError
from fedgant.common.files import write_atomically
from fedgant.server.logic.early_stopping import early_stop
from fedgant.server.logic.events import Event
from fedgant.server.logic.state import State
from fedgant.server.logic.transitions import apply
from fedgant.server.storage.folders import RunFolder

_AT_ONCE = b"now"


def request_stop(folder: RunFolder, at_once: bool) -> State:
    """Ends a run early, or asks its coordinator to. Returns the state as the stop leaves it."""
    if not folder.holds_run:
        raise InputError(f"There is no run in {folder.path}. Give the coordinator's run folder.")
    state = folder.store.load()
    if not state.rounds or ((state.failure or at_once) and not state.rounds_done):
        raise InputError(
            f"The run in {folder.path} has no round to end on, so there would be nothing to "
            "score. To give it up, end its coordinator with Ctrl-C."
        )
    if not early_stop(state, at_once):
        return state
    with folder.unless_in_use() as is_free:
        if is_free:
            if stop := early_stop(folder.store.load(), at_once):
                folder.store.append(stop)
            return folder.store.load()
    # Only the coordinator writes to its store. It looks here before every step.
    write_atomically(folder.stop_request, _AT_ONCE if at_once else b"")
    state = folder.store.load()
    return apply(state, stop) if (stop := early_stop(state, at_once)) else state


def apply_stop_request(folder: RunFolder, state: State, record: Callable[[Event], None]) -> None:
    if folder.stop_request.exists():
        if stop := early_stop(state, folder.stop_request.read_bytes() == _AT_ONCE):
            record(stop)
        folder.stop_request.unlink()
