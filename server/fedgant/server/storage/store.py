"""The SQLite store: a run's charter, and its events in order."""

import errno
import os
import shutil
import sqlite3
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedgant.common.documents.strict_json import RepeatedKeyError, parse_json
from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import rename_durably, sync_folder
from fedgant.server.logic.events import Event, RunStarted, RunStopped
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.transitions import apply

FORMAT_VERSION = 5
"""It rises only when an older reader would go wrong. A reader ignores a field of an event that it
does not know, and refuses an unknown setting or kind of event. All formats share this code."""

_SCHEMA = f"""
    PRAGMA user_version = {FORMAT_VERSION};
    CREATE TABLE charter (json TEXT NOT NULL, crc INTEGER);
    CREATE TABLE events (sequence INTEGER PRIMARY KEY, json TEXT NOT NULL, crc INTEGER);
"""

_EVENT: TypeAdapter[Event] = TypeAdapter(Event)
_UNKNOWN_NAMES = ("extra_forbidden", "literal_error", "union_tag_invalid")
"""pydantic's errors for an unknown key, an unknown choice and an unknown kind of event."""
_WRITER_SECONDS = 30.0
"""The longest wait for a process that is writing."""
_READER_SECONDS = 0.5
"""The longest wait for one that is reading, which may have been suspended."""


def _row(text: str) -> tuple[str, int]:
    """A record with its checksum, since SQLite does not notice a changed byte."""
    return text, zlib.crc32(text.encode())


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
    """One run's store, which has one writer at a time and any number of readers.

    It uses SQLite's rollback journal, since WAL needs write access and shared memory to read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._guards = deque[sqlite3.Connection](maxlen=8)
        """Locks on files that were replaced. Without one, a program that keeps such a file open
        takes the new file's journal for a crash's, and deletes it."""

    def create(self, charter: Charter) -> None:
        with self._draft() as draft, draft._explaining(), draft._transaction() as database:
            database.executescript(_SCHEMA)
            database.execute("INSERT INTO charter VALUES (?, ?)", _row(charter.model_dump_json()))

    def append(self, event: Event) -> None:
        """Stores an event, whatever the readers are doing."""
        with self._explaining():
            try:
                self._insert(event)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    self._insert_into_copy(event)
                elif error.sqlite_errorcode == sqlite3.SQLITE_IOERR_DELETE_NOENT:
                    # The event is written. A reader of a replaced file has deleted its journal.
                    sync_folder(self.path.parent)
                else:
                    raise

    def _insert(self, event: Event) -> None:
        with self._transaction(patience=_READER_SECONDS) as database:
            database.execute("BEGIN EXCLUSIVE")
            if len(database.execute("SELECT * FROM events LIMIT 0").description) == 2:
                # An older release made this store.
                database.execute("ALTER TABLE events ADD COLUMN crc INTEGER")
            row = _row(event.model_dump_json())
            database.execute("INSERT INTO events (json, crc) VALUES (?, ?)", row)
            if isinstance(event, RunStarted | RunStopped):
                # What follows is in this format, and an older fedgant must not misread it.
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def _insert_into_copy(self, event: Event) -> None:
        """Leaves the file to the reader that has locked it, and puts a copy in its place."""
        # This lock admits readers and no writer, so the copy can miss no event.
        self._guards.append(guard := self._connect("rw", _WRITER_SECONDS))
        try:
            guard.execute("BEGIN IMMEDIATE")
            with self._draft() as draft:
                with self._transaction("ro") as source, draft._transaction() as copy:
                    source.backup(copy)
                draft._insert(event)
                shutil.copymode(self.path, draft.path)
                with suppress(PermissionError):
                    os.chown(draft.path, (old := self.path.stat()).st_uid, old.st_gid)
        except BaseException:
            self._guards.pop().close()
            raise

    @contextmanager
    def _draft(self) -> Iterator["Store"]:
        """An empty file that becomes the store after the block, so a crash leaves no half of it."""
        draft = Store(self.path.with_suffix(".partial"))
        draft.path.write_bytes(b"")
        yield draft
        rename_durably(draft.path, self.path)

    def load(self) -> State:
        return next(self.follow())

    def follow(self) -> Iterator[State]:
        """The state as it is each time that it is asked for. Each event is read only once."""
        state, seen = None, 0
        while True:
            charter, events = self.read(after=seen)
            if state and state.charter.plan.run_id != charter.plan.run_id:
                raise FedgantError(f"Another run has taken the place of the one in {self.path}.")
            state, seen = state or State.initial(charter), seen + len(events)
            try:
                for event in events:
                    state = apply(state, event)
            except LookupError:
                raise self._damaged("it lacks a record") from None
            except ValueError as error:
                raise self._damaged(str(error)) from None
            yield state

    def read(self, after: int = 0) -> tuple[Charter, list[Event]]:
        """The charter, and the events but for the first `after`."""
        with self._explaining():
            try:
                rows = self._select(after, "ro")
            except sqlite3.OperationalError as error:
                # An error in decoding text has no code.
                if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_READONLY_ROLLBACK:
                    raise
                # A crash has left half a commit. This is not tried first, since a reader whose
                # file has just been replaced would take the writer's journal for one.
                rows = self._select(after, "rw")
        try:
            stored = _upgraded(Charter.model_validate_json(rows[0][0]))
            events = [_EVENT.validate_json(text) for text, _ in rows[1:]]
            for text, crc in rows:
                parse_json(text)
                if crc is not None and _row(str(text)) != (text, crc):
                    raise self._damaged("a record has changed since it was written")
            return stored, events
        except RepeatedKeyError as error:
            raise self._damaged(str(error)) from None
        except ValidationError as error:
            if all(problem["type"] in _UNKNOWN_NAMES for problem in error.errors()):
                raise InputError(
                    f"{self.path} has a setting or an event that this fedgant does not know. "
                    "Upgrade fedgant. If no newer one wrote it, the store is damaged."
                ) from None
            raise self._damaged("it has a bad record") from None

    def _select(self, after: int, mode: str) -> list[tuple[str, int | None]]:
        """The charter and then the events, each with its checksum if it was given one."""
        with self._transaction(mode) as database:
            database.execute("BEGIN")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise InputError(
                    f"{self.path} has format version {version}, and this fedgant reads up to "
                    f"{FORMAT_VERSION}. Upgrade fedgant."
                )
            if not (charter := database.execute("SELECT *, NULL FROM charter").fetchone()):
                raise self._damaged("it lacks a record")
            query = "SELECT *, NULL FROM events ORDER BY sequence LIMIT -1 OFFSET ?"
            return [charter[:2], *(row[1:3] for row in database.execute(query, [after]))]

    def _damaged(self, how: str) -> FedgantError:
        return FedgantError(f"The store {self.path} is damaged: {how}. Restore it from a backup.")

    def _connect(self, mode: str, patience: float) -> sqlite3.Connection:
        # Neither ro nor rw creates the file, and rw still opens one that is read-only.
        uri = f"{self.path.absolute().as_uri()}?mode={mode}"
        return sqlite3.connect(uri, uri=True, timeout=patience)

    @contextmanager
    def _transaction(
        self, mode: str = "rw", patience: float = _WRITER_SECONDS
    ) -> Iterator[sqlite3.Connection]:
        with closing(self._connect(mode, patience)) as database, database:
            # Deleting the journal is what commits, and only EXTRA syncs that.
            database.execute("PRAGMA synchronous = EXTRA")
            # On macOS, a sync otherwise ends at the drive's cache.
            database.execute("PRAGMA fullfsync = ON")
            yield database

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from None
            raise FedgantError(f"Cannot use the store {self.path}: {error}.") from None
