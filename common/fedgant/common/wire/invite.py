"""An invite: the one file that a remote host needs to reach a run and prove who it is."""

import json
import ssl
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from fedgant.common.errors import InputError
from fedgant.common.names import FINGERPRINT, is_name

SUFFIX = ".invite"
MAX_INVITE_BYTES = 1 << 20

EXPIRED = "fedgant-invite", "expired"
"""The trailer of a refusal that a renewal would lift."""

Role = Literal["client", "watcher"]


class Invite(BaseModel):
    """The content of an invite file."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    fedgant_invite: Literal[1]
    """The format's version."""
    address: str
    name: str
    role: Role
    token: str = Field(pattern=r"^[A-Za-z0-9_-]{32,128}$", repr=False)
    server_name: str | None = Field(pattern=r"^[A-Za-z0-9.-]{1,253}$")
    """What the coordinator's certificate must be for. Null is the address's host."""
    authority: str | None = Field(min_length=1)
    """The PEM certificates to trust. Null is the public authorities."""
    key: str | None = Field(None, pattern=f"^{FINGERPRINT}$")
    """The fingerprint of the run's signing key. Older invites have none."""

    @field_validator("name")
    @classmethod
    def _printable(cls, name: str) -> str:
        if not is_name(name):
            raise ValueError("not a name")
        return name

    @field_validator("authority")
    @classmethod
    def _loadable(cls, pem: str | None) -> str | None:
        if pem and not holds_certificates(pem):
            raise ValueError("not a certificate")
        return pem


def holds_certificates(pem: str) -> bool:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, TypeError, ValueError):
        return False
    return True


def read_invite(path: Path) -> Invite:
    try:
        with path.open("rb") as file:
            return Invite.model_validate(json.loads(file.read(MAX_INVITE_BYTES)))
    except OSError as error:
        raise InputError(
            f"Cannot read the invite {path}: {error.strerror}. Give the file that `fedgant invite` "
            "wrote, as a user who may read it."
        ) from None
    # The message never quotes the file, which may hold a secret.
    except (ValueError, RecursionError):
        raise InputError(
            f"{path} is not an invite, or it is damaged or from a newer fedgant. Copy the file "
            "that `fedgant invite` wrote again, unchanged."
        ) from None


def is_invite(target: str) -> bool:
    """Whether a command's ADDRESS|INVITE means a file."""
    path = Path(target)
    return path.suffix == SUFFIX or (path.exists() and not path.is_dir())
