"""The run's signing key, and signing with it."""

from dataclasses import dataclass, field
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedgant.common.documents.statement import (
    REPORT,
    BadSignatureError,
    Statement,
    Subject,
    fingerprint_of,
    read_report_signature,
)
from fedgant.common.errors import InputError
from fedgant.common.files import file_sha256, sha256, write_atomically
from fedgant.server.logic.state import Charter, State
from fedgant.server.logic.terms import terms_of
from fedgant.server.storage.folders import RunFolder
from fedgant.server.storage.invite_list import locked_secret


@dataclass(frozen=True)
class Signer:
    """Signs statements about one run."""

    key: Ed25519PrivateKey = field(repr=False)
    run_id: str
    terms_sha256: str

    @classmethod
    def of(cls, folder: RunFolder, charter: Charter) -> Self:
        return cls(run_key(folder), charter.plan.run_id, sha256(terms_of(charter).encode()))

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.key.public_key())

    def sign(self, subject: Subject, digest: str) -> str:
        return Statement(self.run_id, self.terms_sha256, subject, digest).signed_by(self.key)


def run_key(folder: RunFolder) -> Ed25519PrivateKey:
    """Makes the key on first use. The file with its fingerprint tells a lost key from none."""
    if not folder.key_fingerprint.exists():
        with locked_secret(folder.signing_key) as write:
            if not (folder.signing_key.exists() or folder.key_fingerprint.exists()):
                write(_new_key())
            line = f"{fingerprint_of(_read_key(folder).public_key())}\n"
            owner = folder.signing_key.stat().st_uid
            write_atomically(folder.key_fingerprint, line.encode(), owner=owner)
    key = _read_key(folder)
    if folder.key_fingerprint.read_bytes().strip() != fingerprint_of(key.public_key()).encode():
        raise _unusable(folder, f"does not have the fingerprint in {folder.key_fingerprint}")
    return key


def run_fingerprint(folder: RunFolder) -> str:
    return fingerprint_of(run_key(folder).public_key())


def _new_key() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _read_key(folder: RunFolder) -> Ed25519PrivateKey:
    try:
        key = serialization.load_pem_private_key(folder.signing_key.read_bytes(), password=None)
    except FileNotFoundError:
        raise _unusable(folder, "is missing") from None
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise _unusable(folder, "is damaged") from None
    if not isinstance(key, Ed25519PrivateKey):
        raise _unusable(folder, "is not an Ed25519 key")
    return key


def _unusable(folder: RunFolder, problem: str) -> InputError:
    return InputError(
        f"The run's signing key {folder.signing_key} {problem}. Nothing else is lost. Restore it "
        f"from a backup, and run the command again. With no backup, delete it and "
        f"{folder.key_fingerprint}: the run then goes on with a new key, which each client must "
        "accept with `fedgant join --coordinator-key`."
    )


def report_sha256(folder: RunFolder, state: State) -> str:
    """That of the first result, once it is stored. The oldest releases stored only the file."""
    assert state.scores
    return state.scores.report_sha256 or file_sha256(folder.report)


def sign_report(folder: RunFolder, state: State) -> None:
    """Writes report.sig, if the first result is stored and lacks one. No other is ever signed."""
    if state.scores and not folder.signature.exists():
        line = Signer.of(folder, state.charter).sign(REPORT, report_sha256(folder, state))
        write_atomically(folder.signature, f"{line}\n".encode())


def refuse_second_report(folder: RunFolder, state: State) -> None:
    """Raises if the store is from before the report that the folder has signed."""
    try:
        signed = None if state.scores else read_report_signature(folder.signature)
    except BadSignatureError as error:
        raise InputError(f"{folder.signature} is damaged: {error}. Move it away.") from None
    if signed:
        raise InputError(
            f"{folder.signature} signs a result, and {folder.store.path} is from before it, as "
            "after restoring an older backup. Going on would sign a second result, which counts "
            "as proof of cheating. Restore the later store. Only if nobody has had the first "
            f"result, delete {folder.signature} to go on."
        )
