"""The coordinator's TLS certificates: the run's own, and one that an operator brings."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from fedgant.common.errors import InputError
from fedgant.server.storage.invite_list import locked_secret

SERVER_NAME = "coordinator.fedgant.invalid"
"""An invite trusts one certificate under this name, so any address that leads there works."""

_PEM = serialization.Encoding.PEM
_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class KeyPair:
    """A private key and its certificate chain, in PEM form."""

    key: bytes = field(repr=False)
    chain: bytes


def run_key_pair(path: Path) -> KeyPair:
    """Returns the run's own key and certificate, making them on first use.

    One file holds both, so that a crash cannot leave one without the other.
    """
    if not path.exists():
        with locked_secret(path) as write:
            if not path.exists():
                write(_new_key_and_certificate())
    return read_key_pair(path, path)


def read_key_pair(certificate_file: Path, key_file: Path) -> KeyPair:
    """Reads and checks a certificate and its key, since gRPC says only that it could not bind."""
    chain = read_certificates(certificate_file)
    try:
        key = serialization.load_pem_private_key(_read(key_file), password=None)
    except TypeError:
        raise InputError(f"The key {key_file} has a password. Give a copy without one.") from None
    except (ValueError, UnsupportedAlgorithm):
        raise InputError(f"{key_file} holds no private key in PEM form.") from None
    if key.public_key() != chain[0].public_key():
        raise InputError(
            f"{key_file} is not the key of the first certificate in {certificate_file}."
        )
    is_p256 = isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, ec.SECP256R1)
    if not (is_p256 or isinstance(key, rsa.RSAPrivateKey)):
        raise InputError(f"gRPC cannot use the kind of key in {key_file}. Use RSA, or ECDSA P-256.")
    if (end := chain[0].not_valid_after_utc) < datetime.now(UTC):
        raise InputError(f"The certificate {certificate_file} expired on {end:%Y-%m-%d}. Renew it.")
    return KeyPair(_key_as_pem(key), as_pem(chain))


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(_read(path))
    except (ValueError, x509.InvalidVersion):
        raise InputError(f"{path} holds no certificate in PEM form.") from None


def as_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _key_as_pem(key: PrivateKeyTypes) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _new_key_and_certificate() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, SERVER_NAME)])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # It lasts as long as its run folder, and a client's wrong clock must not matter.
        .not_valid_before(datetime(2000, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _key_as_pem(key) + as_pem([certificate])
