"""Bringing a published model up to date by its changes, with `compression.model: sparse`."""

from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from fedgant.client.connection import Connection
from fedgant.client.state_folder import StateFolder
from fedgant.client.validation import InvalidResponseError
from fedgant.common import logs
from fedgant.common.files import open_to_overwrite
from fedgant.common.limits import MOST_CHANGES
from fedgant.common.tensors.bundles import model_in
from fedgant.common.tensors.compression import SCALES
from fedgant.common.tensors.layout import Layout, UnusableError, read_tensors
from fedgant.common.tensors.sparse import RESULT, as_result, with_changes
from fedgant.common.tensors.state_dicts import Tensors, sha256_of, stream
from fedgant.common.wire.resume_note import ResumeNote

_logger = logs.get_logger(__name__)


def catch_up(
    model: str, layout: Layout, frozen: Set[str], connection: Connection, folder: StateFolder
) -> str | None:
    """Turns the folder's pulled model into the one for `model`, and returns its hash.

    It returns None if that has to be pulled whole. `layout` is without the `frozen` tensors.
    """
    if not (held := _held(folder.pulled, layout, frozen)):
        return None
    connection.pull_changes(model, sha256_of(held), layout.max_file_size, folder.changes)
    try:
        if not (bundle := read_tensors(folder.changes)):
            return None
        for slot in range(MOST_CHANGES):
            if changes := model_in(bundle, slot):
                held = with_changes(held, layout.or_packed().take(changes))
    except UnusableError as problem:
        raise InvalidResponseError("changes to the model", str(problem)) from None
    ours = as_result(digest := sha256_of(held))
    if RESULT not in bundle or bundle[RESULT].dtype != ours.dtype or not bundle[RESULT].equal(ours):
        _logger.warning("The changes do not give the coordinator's model, so it is pulled whole.")
        return None
    ResumeNote(folder.pulled).drop()
    with open_to_overwrite(folder.pulled) as file:
        file.writelines(stream(held))
        file.truncate()
    return digest


def _held(file: Path, layout: Layout, frozen: Set[str]) -> Tensors | None:
    """The pulled model, if it has a published one's form. Damage shows in its hash."""
    with suppress(OSError, UnusableError):
        tensors = read_tensors(file)
        # Copied, since the file is about to be written over.
        kept = (name for name in tensors if name.removesuffix(SCALES) not in frozen)
        return layout.take({name: tensors[name].clone() for name in kept})
    return None
