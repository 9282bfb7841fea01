"""Ending a run early, whether or not its coordinator is running."""

from fedgant.common.errors import InputError
from fedgant.common.files import write_atomically
from fedgant.server.logic.rounds import early_stop
from fedgant.server.logic.state import State, apply
from fedgant.server.storage.run_folder import RunFolder


def request_stop(folder: RunFolder) -> State:
    """Gives the state as the stop leaves it."""
    if not folder.holds_run:
        raise InputError(f"There is no run in {folder.path}. Give the coordinator's run folder.")
    state = folder.store.load()
    if not state.rounds or (state.failure and not state.rounds_done):
        raise InputError(
            f"The run in {folder.path} has no round to end on, so there would be nothing to "
            "score. To give it up, end its coordinator with Ctrl-C."
        )
    if not early_stop(state):
        return state
    if folder.is_in_use():
        # Only the coordinator writes to its store. It looks here before every step.
        write_atomically(folder.stop_request, b"")
        state = folder.store.load()
        return apply(state, stop) if (stop := early_stop(state)) else state
    with folder.claimed():
        if stop := early_stop(folder.store.load()):
            folder.store.append(stop)
    return folder.store.load()
