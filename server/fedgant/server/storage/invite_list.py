"""A run's list of invites, and writing the secret files that lie beside it.

Commands change the list while a coordinator reads it, so the file is always whole.
"""

import os
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
from pydantic import (
    AwareDatetime,
    Field,
    TypeAdapter,
    ValidationError,
    field_serializer,
    model_validator,
)

from fedgant.common.errors import FedgantError, InputError
from fedgant.common.expiry import Expiry
from fedgant.common.files import sha256, write_atomically
from fedgant.common.wire.invite import Role
from fedgant.server.logic.attendance import Attendance
from fedgant.server.logic.events import Record

_UNTIL = " until "
"""Joins a hash and its expiry in the file. A release that knows no expiry would ignore a field of
its own, and drop it when it rewrites the list. This way it keeps the date, and matches no token."""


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
    expires: AwareDatetime | None = Field(default=None, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _split_expiry(cls, fields: Any) -> Any:
        if not (isinstance(fields, dict) and _UNTIL in str(stored := fields.get("token_sha256"))):
            return fields
        digest, _, expires = str(stored).partition(_UNTIL)
        return fields | {"token_sha256": digest, "expires": expires}

    @field_serializer("token_sha256")
    def _join_expiry(self, digest: str) -> str:
        return f"{digest}{_UNTIL}{self.expiry.iso}" if self.expiry else digest

    @property
    def expiry(self) -> Expiry | None:
        return Expiry.of(self.expires) if self.expires else None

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
        self._expiries: dict[str, datetime | None] = {}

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
            self._expiries = {i.name: i.expires for i in self._invitees if not i.revoked}
        return self._invitees

    def valid(self) -> list[Invitee]:
        """Those that are not revoked. One that has expired keeps its place, for a renewal."""
        return [invitee for invitee in self.invitees() if not invitee.revoked]

    def attendance(self, connected: Set[str] | None) -> Attendance:
        expected = tuple(invitee.name for invitee in self.valid() if invitee.role == "client")
        reserved = {invitee.name for invitee in self.invitees()}
        revoked = reserved - set(expected)
        withdrawn = {invitee.name for invitee in self.invitees() if invitee.is_withdrawn} & revoked
        expiries = {i.name: Expiry.of(i.expires) for i in self.valid() if i.expires}
        expired = {name for name, expiry in expiries.items() if expiry.stage == "past"}
        present = None if connected is None else connected - revoked - expired
        return Attendance(present, expected, reserved, withdrawn, expiries=expiries)

    def expiry_of(self, name: str) -> datetime | None:
        return self._expiries.get(name) if self.invitees() else None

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
