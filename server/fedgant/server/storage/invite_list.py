"""A run's list of invites, and writing the secret files that lie beside it.

Commands change the list while a coordinator reads it, so the file is always whole.
"""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import filelock
from pydantic import TypeAdapter, ValidationError

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.files import sha256, write_atomically
from fedgant.common.wire.invite import Role
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import Record


class Invitee(Record):
    """What the coordinator keeps of one invite."""

    name: str
    role: Role
    address: str
    token_sha256: str
    """The token itself is only in the invite, so reading a run folder lets nobody in."""
    needs_own_certificate: bool = False
    """It trusts the operator's certificate, and not the run's."""
    revoked: bool = False
    replaced: bool = False
    """It is revoked, and a later invite has its place."""

    @property
    def is_withdrawn(self) -> bool:
        return self.role == "client" and self.revoked and not self.replaced


_INVITEES = TypeAdapter(tuple[Invitee, ...])


def hash_token(token: str) -> str:
    return sha256(token.encode(errors="replace"))


class InviteList:
    """The file that lists a run's invites, read again whenever it changes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version: object = None
        self._invitees: tuple[Invitee, ...] = ()
        self._by_hash: dict[str, Invitee] = {}

    def invitees(self) -> tuple[Invitee, ...]:
        """The current invitees, oldest first. It costs one `stat` unless the file has changed."""
        try:
            stat = self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            self._version, self._invitees, self._by_hash = None, (), {}
            return ()
        if (version := (stat.st_ino, stat.st_mtime_ns, stat.st_size)) != self._version:
            try:
                self._invitees = _INVITEES.validate_json(self.path.read_bytes())
            except ValidationError:
                raise FedgantError(
                    f"{self.path} is damaged. Restore it, or delete it and invite everyone again."
                ) from None
            self._version, self._by_hash = version, {i.token_sha256: i for i in self._invitees}
        return self._invitees

    def valid(self) -> list[Invitee]:
        return [invitee for invitee in self.invitees() if not invitee.revoked]

    def attendance(self, connected: Set[str] | None) -> Attendance:
        expected = tuple(invitee.name for invitee in self.valid() if invitee.role == "client")
        reserved = {invitee.name for invitee in self.invitees()}
        revoked = reserved - set(expected)
        withdrawn = {invitee.name for invitee in self.invitees() if invitee.is_withdrawn} & revoked
        present = None if connected is None else connected - revoked
        return Attendance(present, expected, reserved, withdrawn)

    def holder_of(self, token: str) -> Invitee | None:
        self.invitees()
        return self._by_hash.get(hash_token(token))

    @contextmanager
    def editing(self) -> Iterator[list[Invitee]]:
        with locked_secret(self.path) as write:
            invitees = list(self.invitees())
            yield invitees
            write(_INVITEES.dump_json(tuple(invitees), indent=2))


@contextmanager
def locked_secret(path: Path) -> Iterator[Callable[[bytes], None]]:
    """Locks a secret file against other writers, and yields the function that replaces it."""
    folder, lock = path.parent, path.with_suffix(".lock")
    folder.parent.mkdir(parents=True, exist_ok=True)
    owner = folder.parent.stat().st_uid
    if os.geteuid() not in (0, owner):
        raise InputError(f"{folder.parent} belongs to user {owner}. Run this as that user.")
    folder.mkdir(exist_ok=True)
    other = None if owner == os.geteuid() else owner
    with filelock.FileLock(lock):
        for made in () if other is None else (folder, lock):
            os.chown(made, owner, -1, follow_symlinks=False)
        yield lambda content: write_atomically(path, content, secret=True, owner=other)
