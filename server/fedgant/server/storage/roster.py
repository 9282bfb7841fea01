"""A run's invites. Commands change the file while a coordinator reads it, so it is always whole."""

from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fedgant.common.errors import FedgantError
from fedgant.common.hashing import sha256
from fedgant.common.wire.invite import Role
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import Record
from fedgant.server.storage.secret_files import locked_secret


class Guest(Record):
    name: str
    role: Role
    address: str
    token_sha256: str
    """The token itself is only in the invite, so reading a run folder lets nobody in."""
    needs_own_certificate: bool = False
    """It trusts the operator's certificate, and not the run's."""
    revoked: bool = False


_GUESTS = TypeAdapter(tuple[Guest, ...])


def hash_token(token: str) -> str:
    return sha256(token.encode(errors="replace"))


class Roster:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: object = None
        self._guests: tuple[Guest, ...] = ()
        self._by_hash: dict[str, Guest] = {}

    def guests(self) -> tuple[Guest, ...]:
        """As they are now, oldest first. It costs one `stat` unless the file has changed."""
        try:
            stat = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            self._version, self._guests, self._by_hash = None, (), {}
            return ()
        if (version := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != self._version:
            try:
                self._guests = _GUESTS.validate_json(self.path.read_bytes())
            except ValidationError:
                raise FedgantError(
                    f"{self.path} is damaged. Restore it, or delete it and invite everyone again."
                ) from None
            self._version, self._by_hash = version, {g.token_sha256: g for g in self._guests}
        return self._guests

    def valid(self) -> list[Guest]:
        return [guest for guest in self.guests() if not guest.revoked]

    def attendance(self, connected: Set[str] | None) -> Attendance:
        expected = tuple(guest.name for guest in self.valid() if guest.role == "client")
        reserved = {guest.name for guest in self.guests()}
        revoked = reserved - set(expected)
        return Attendance(None if connected is None else connected - revoked, expected, reserved)

    def holder_of(self, token: str) -> Guest | None:
        self.guests()
        return self._by_hash.get(hash_token(token))

    @contextmanager
    def editing(self) -> Iterator[list[Guest]]:
        with locked_secret(self.path) as write:
            guests = list(self.guests())
            yield guests
            write(_GUESTS.dump_json(tuple(guests), indent=2))
