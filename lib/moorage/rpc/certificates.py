"""Makes certificates, and the private files that hold their keys."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

_UNUSED = (
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name)


class Certificate:
    """With no issuer, it is its own authority."""

    def __init__(
        self,
        name: str,
        groups: Sequence[str] = (),
        issuer: "Certificate | None" = None,
        hosts: Sequence[str] = ("127.0.0.1",),
        days: int = 365,
    ) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        organisations = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
        self._subject = x509.Name([*organisations, x509.NameAttribute(NameOID.COMMON_NAME, name)])
        signer = issuer or self
        now = datetime.now(UTC)
        builder = (
            x509.CertificateBuilder()
            .subject_name(self._subject)
            .issuer_name(signer._subject)
            .public_key(self._key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=days))
            .add_extension(x509.BasicConstraints(ca=issuer is None, path_length=None), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(self._key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer._key.public_key()), critical=False)
            .add_extension(
                x509.KeyUsage(**dict.fromkeys(_UNUSED, False), digital_signature=True, key_cert_sign=issuer is None),
                critical=True,
            )
        )
        if hosts:
            builder = builder.add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
        certificate = builder.sign(signer._key, hashes.SHA256())
        self.pem = certificate.public_bytes(serialization.Encoding.PEM).decode()
        self.key_pem = self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        ).decode()

    @classmethod
    def read(cls, pem: str, key_pem: str) -> "Certificate":
        """One that was made earlier. It raises ValueError if either cannot be read."""
        found, certificate = cls.__new__(cls), x509.load_pem_x509_certificate(pem.encode())
        key = serialization.load_pem_private_key(key_pem.encode(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("its key is not one that Moorage made")
        found.pem, found.key_pem, found._key, found._subject = pem, key_pem, key, certificate.subject
        return found


def is_due_for_renewal(pem: str) -> bool:
    """Whether two thirds of its life have passed."""
    certificate = x509.load_pem_x509_certificate(pem.encode())
    end = certificate.not_valid_after_utc
    return datetime.now(UTC) >= end - (end - certificate.not_valid_before_utc) / 3


def write_private(path: Path, text: str) -> Path:
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    return path
