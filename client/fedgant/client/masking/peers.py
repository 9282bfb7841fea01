"""A site's own signing key, and the file in which members list each other's."""

import base64
import codecs
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedgant.common.errors import InputError
from fedgant.common.files import sha256, sync_folder, user_state_folder, write_atomically
from fedgant.common.limits import MIN_SUMMED
from fedgant.common.names import check_name, file_stem
from fedgant.common.text import counted

_PREFIX = "ed25519:"
_LINE = re.compile(rf"{_PREFIX}([\w-]{{43}})\s+(.+)", re.ASCII)
_KEY_BYTES = 32
_MAX_FILE_BYTES = 4 << 20


def key_path(name: str) -> Path:
    stem = f"{file_stem(name) or 'client'}-{sha256(name.encode())[:16]}"
    return user_state_folder() / "signing-keys" / stem


def site_key(name: str) -> bytes | None:
    """The private key that this user has made for this name, if any."""
    path = key_path(name)
    # A client of Compose may have no home folder that it can enter.
    if not os.path.exists(path):  # noqa: PTH110
        return None
    with suppress(ValueError):
        if len(key := bytes.fromhex(path.read_text())) == _KEY_BYTES:
            return key
    raise InputError(
        f"The signing key {path} is damaged. Restore it, or delete it, run `fedgant key` again "
        "and send the new line to the other members."
    )


def make_site_key(name: str) -> bytes:
    """Gives the key that is there already, if there is one."""
    check_name(name)
    if key := site_key(name):
        return key
    key, path = secrets.token_bytes(_KEY_BYTES), key_path(name)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(path, f"{key.hex()}\n".encode(), secret=True)
    sync_folder(path.parent.parent)
    return key


def line_for(name: str, private: bytes) -> str:
    return f"{_PREFIX}{base64.urlsafe_b64encode(_public(private)).decode().rstrip('=')} {name}"


def _public(private: bytes) -> bytes:
    return Ed25519PrivateKey.from_private_bytes(private).public_key().public_bytes_raw()


def read_peers(path: Path, name: str | None) -> dict[str, bytes]:
    """Each member's public key, by name. The file must list this site with its own key."""
    peers: dict[str, bytes] = {}
    for number, line in enumerate(map(str.strip, _text_of(path).splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _LINE.fullmatch(line)):
            raise InputError(
                f"Line {number} of {path} is not a key and a name. Paste each member's line as "
                "`fedgant key NAME` printed it."
            )
        key, member = base64.urlsafe_b64decode(f"{match[1]}="), match[2]
        if peers.get(member, key) != key or (member not in peers and key in peers.values()):
            raise InputError(
                f"Line {number} of {path} repeats a name or a key. Each member needs one key of "
                "its own."
            )
        peers[member] = key
    if len(peers) < MIN_SUMMED:
        raise InputError(
            f"{path} lists {counted(len(peers), 'member')}, and secure aggregation needs "
            f"{MIN_SUMMED}. Add each member's line from `fedgant key NAME`, and this site's own."
        )
    _check_own_line(path, peers, name)
    return peers


def _check_own_line(path: Path, peers: dict[str, bytes], name: str | None) -> None:
    if name is None:
        raise InputError(f"--peers needs --name, with this site's name in {path}.")
    if not (key := site_key(name)):
        raise InputError(
            f"This user has no signing key for {name!r} in {key_path(name).parent}. Make one with "
            "`fedgant key NAME`, and have every member put its line in the --peers file."
        )
    if peers.get(name) != _public(key):
        raise InputError(
            f"{path} lacks this site's own line, which every member needs: {line_for(name, key)}"
        )


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES)
        # PowerShell's `>` writes UTF-16.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read the --peers file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The --peers file {path} is not text in UTF-8. Save it so.") from None
