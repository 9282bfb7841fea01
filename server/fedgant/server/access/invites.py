"""Making, renewing and revoking invites."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from fedgant.common.errors import InputError
from fedgant.common.files import write_atomically
from fedgant.common.names import check_name, confusion
from fedgant.common.text import listed
from fedgant.common.wire.invite import Invite, Role, read_invite
from fedgant.common.wire.network import Address
from fedgant.server.access import certificates
from fedgant.server.access.signing import run_fingerprint
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.invite_list import Invitee, hash_token

PUBLIC = "public"
"""As --tls-ca, the public certificate authorities."""


def invite(
    folder: RunFolder,
    name: str,
    role: Role,
    address: Address,
    output: Path,
    tls_ca: str | None,
    expires: datetime | None = None,
    upstream: Address | None = None,
) -> None:
    """`upstream` is the coordinator's own address, if a reverse proxy ends TLS at `address`."""
    check_name(name)
    if upstream and not tls_ca:
        raise InputError(
            "With --upstream, the holder sees the reverse proxy's certificate. Add --tls-ca, with "
            f"the authority that signed it: a PEM file, or {PUBLIC}."
        )
    address.check_diallable()
    if not address.port:
        raise InputError(f"Nobody can dial port 0. Give the port that {address.host} listens on.")
    if not output.parent.is_dir():
        raise InputError(f"There is no folder {output.parent}. Choose another --output.")
    authority = None
    if tls_ca and tls_ca != PUBLIC:
        authority = certificates.as_pem(certificates.read_certificates(Path(tls_ca)))
    with folder.invite_list.editing() as invitees:
        if any(invitee.name == name and not invitee.revoked for invitee in invitees):
            raise InputError(
                f"{name} already has an invite. To replace it, `fedgant revoke` that one first. To "
                "change when it expires, use `fedgant renew`."
            )
        # A client's seat can always be given back to it.
        seated = folder.store.load().clients if folder.holds_run else {}
        others = [*seated, *(invitee.name for invitee in invitees if not invitee.revoked)]
        if name not in seated and (problem := confusion(name, others)):
            raise InputError(problem)
        if output.exists() and not _is_revoked(folder, output):
            raise InputError(f"{output} would be overwritten. Choose another --output.")
        if not tls_ca:
            authority = certificates.run_key_pair(folder.server_key).chain
        server_name = None if tls_ca else certificates.SERVER_NAME
        content, invitee = _issue(folder, name, role, address, server_name, authority)
        # The file comes first, so that no name is taken by an invite that nobody holds.
        write_atomically(output, f"{content.model_dump_json(indent=2)}\n".encode(), secret=True)
        if role == "client":
            _replace_withdrawn(invitees, name, folder)
        if upstream:
            # The reverse proxy is the one that dials the coordinator, and trusts the run's key.
            certificates.run_key_pair(folder.server_key)
            dialled = {"address": str(upstream), "needs_own_certificate": False}
            invitee = invitee.model_copy(update=dialled)
        invitees.append(invitee.model_copy(update={"expires": expires}))


def _replace_withdrawn(invitees: list[Invitee], name: str, folder: RunFolder) -> None:
    """Lets a new invite take the place of a revoked one: its own, or else one that never came."""
    withdrawn = [invitee for invitee in invitees if invitee.is_withdrawn]
    seated = folder.store.load().clients if withdrawn and folder.holds_run else {}
    own = [invitee for invitee in withdrawn if invitee.name == name]
    for old in own or [invitee for invitee in withdrawn if invitee.name not in seated][:1]:
        invitees[invitees.index(old)] = old.model_copy(update={"replaced": True})


def invite_workers(folder: RunFolder, names: Sequence[str], address: Address) -> dict[str, Invite]:
    """Issues invites for the clients of `fedgant run` on other machines, replacing earlier ones."""
    authority = certificates.run_key_pair(folder.server_key).chain
    issued = [
        _issue(folder, n, "client", address, certificates.SERVER_NAME, authority) for n in names
    ]
    with folder.worker_invite_list.editing() as invitees:
        invitees[:] = [invitee for _, invitee in issued]
    return {content.name: content for content, _ in issued}


def _issue(
    folder: RunFolder,
    name: str,
    role: Role,
    address: Address,
    server_name: str | None,
    authority: bytes | None,
) -> tuple[Invite, Invitee]:
    content = Invite(
        fedgant_invite=1,
        address=str(address),
        name=name,
        role=role,
        token=secrets.token_urlsafe(32),
        server_name=server_name,
        authority=authority.decode() if authority else None,
        key=run_fingerprint(folder),
    )
    return content, Invitee(
        name=name,
        role=role,
        address=content.address,
        token_sha256=hash_token(content.token),
        needs_own_certificate=server_name is None,
    )


def renew(folder: RunFolder, name: str, expires: datetime | None) -> None:
    """Changes when an invite expires. Its token stays, so its holder needs no new file."""
    _check_invited(folder, name)
    with folder.invite_list.editing() as invitees:
        if not (own := [i for i in invitees if i.name == name and not i.revoked]):
            raise InputError(
                f"The invite of {name} is revoked, which is for good. Make a new one with "
                "`fedgant invite`."
            )
        invitees[invitees.index(own[0])] = own[0].model_copy(update={"expires": expires})


def _check_invited(folder: RunFolder, name: str) -> None:
    if name not in (
        names := dict.fromkeys(invitee.name for invitee in folder.invite_list.invitees())
    ):
        known = f"The invited are {listed(names, 20)}" if names else "Nobody is invited"
        raise InputError(f"{name!r} has no invite in {folder.path}. {known}.")


def revoke(folder: RunFolder, name: str) -> None:
    _check_invited(folder, name)
    with folder.invite_list.editing() as invitees:
        invitees[:] = [
            i.model_copy(update={"revoked": i.revoked or i.name == name}) for i in invitees
        ]


def _is_revoked(folder: RunFolder, file: Path) -> bool:
    with suppress(InputError):
        invitee = folder.invite_list.holder_of(read_invite(file).token)
        return bool(invitee and invitee.revoked)
    return False
