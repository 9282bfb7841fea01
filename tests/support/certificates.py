"""An operator's own certificate authority, and the certificates that it signs."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PEM = serialization.Encoding.PEM


def write_certificates(host="localhost", days=1, password=None, curve=ec.SECP256R1):
    """Writes ca.pem, cert.pem and key.pem."""
    ca_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(curve())

    def sign(subject, public_key, extension):
        builder = x509.CertificateBuilder(
            _name("Test authority"),
            _name(subject),
            public_key,
            x509.random_serial_number(),
            datetime.now(UTC) - timedelta(days=9),
            datetime.now(UTC) + timedelta(days=days),
        )
        return builder.add_extension(extension, False).sign(ca_key, hashes.SHA256())

    name = x509.IPAddress(ipaddress.ip_address(host)) if host[0].isdigit() else x509.DNSName(host)
    ca = sign("Test authority", ca_key.public_key(), x509.BasicConstraints(True, None))
    Path("ca.pem").write_bytes(ca.public_bytes(PEM))
    leaf = sign("Coordinator", key.public_key(), x509.SubjectAlternativeName([name]))
    Path("cert.pem").write_bytes(leaf.public_bytes(PEM))
    lock = (
        serialization.BestAvailableEncryption(password)
        if password
        else serialization.NoEncryption()
    )
    Path("key.pem").write_bytes(key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, lock))
    return Path("cert.pem"), Path("key.pem")


def _name(text):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])
