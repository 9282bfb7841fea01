"""The SQLite store: a run's charter, and its events in order."""

import errno
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import rename_durably
from fedgant.server.logic.events import Event, RunStarted, RunStopped
from fedgant.server.logic.state import Charter, State, replay

FORMAT_VERSION = 5
"""It rises only when an older reader would go wrong. A reader ignores a field of an event that it
does not know, and refuses an unknown setting or kind of event. All formats share this code."""

_SCHEMA = f"""
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE charter (json TEXT NOT NULL);
    CREATE TABLE events (sequence INTEGER PRIMARY KEY, json TEXT NOT NULL);
"""

_EVENT: TypeAdapter[Event] = TypeAdapter(Event)
_UNKNOWN_NAMES = ("extra_forbidden", "literal_error", "union_tag_invalid")
"""pydantic's errors for an unknown key, an unknown choice and an unknown kind of event."""


def _upgraded(charter: Charter) -> Charter:
    """A charter of format 1, with the settings of format 2, in which its terms are stated.

    It goes on without the cap of federation.max_weight.
    """
    settings = charter.settings
    if "max_weight" in settings.federation.model_fields_set:
        return charter
    added = {
        "federation": settings.federation.model_copy(update={"max_weight": 1.0}),
        "scoring": settings.scoring.model_copy(
            update={"weigh_by_count": False, "cross_check": False}
        ),
    }
    return charter.model_copy(update={"settings": settings.model_copy(update=added)})


class Store:
    """One run's store. It uses SQLite's rollback journal, since WAL needs write access to read."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def create(self, charter: Charter) -> None:
        """Creates the store under another name and renames it, so it is either whole or absent."""
        draft = Store(self.path.with_suffix(".partial"))
        draft.path.write_bytes(b"")
        with draft._transaction() as database:
            database.executescript(_SCHEMA)
            database.execute("INSERT INTO charter VALUES (?)", [charter.model_dump_json()])
        rename_durably(draft.path, self.path)

    def append(self, event: Event) -> None:
        with self._transaction() as database:
            database.execute("INSERT INTO events (json) VALUES (?)", [event.model_dump_json()])
            if isinstance(event, RunStarted | RunStopped):
                # What follows is in this format, and an older fedgant must not misread it.
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def load(self) -> State:
        try:
            return replay(*self.read())
        except LookupError:
            raise FedgantError(f"The store {self.path} is damaged: it lacks a record.") from None

    def read(self) -> tuple[Charter, list[Event]]:
        with self._transaction() as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this fedgant reads up to "
                    f"{FORMAT_VERSION}. Upgrade fedgant."
                )
            (charter,) = database.execute("SELECT json FROM charter").fetchone()
            rows = database.execute("SELECT json FROM events ORDER BY sequence").fetchall()
        try:
            return _upgraded(Charter.model_validate_json(charter)), [
                _EVENT.validate_json(r) for (r,) in rows
            ]
        except ValidationError as error:
            if all(problem["type"] in _UNKNOWN_NAMES for problem in error.errors()):
                raise InputError(
                    f"{self.path} has a setting or an event that this fedgant does not know. "
                    "Upgrade fedgant. If no newer one wrote it, the store is damaged."
                ) from None
            raise FedgantError(f"The store {self.path} is damaged: it has a bad record.") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        # mode=rw never creates the file, and still opens one that is read-only.
        uri = f"{self.path.absolute().as_uri()}?mode=rw"
        try:
            with closing(sqlite3.connect(uri, uri=True, timeout=30)) as database, database:
                # Deleting the journal is what commits, and only EXTRA syncs that.
                database.execute("PRAGMA synchronous = EXTRA")
                yield database
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from None
            raise FedgantError(f"Cannot use the store {self.path}: {error}.") from None
