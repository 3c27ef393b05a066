"""Reads the certificates by which services know each other, and reads them again when they are renewed."""

import logging
import ssl
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

from moorage.model.errors import MoorageError, Reason

# As in a Kubernetes Secret of the type kubernetes.io/tls.
CA, CERTIFICATE, KEY = "ca.crt", "tls.crt", "tls.key"
SERVICE_NAME = "moorage"
_REREAD_S = 1

log = logging.getLogger(__name__)


def names_a_service(common_name: str) -> bool:
    """An authority may sign for others too."""
    return common_name == SERVICE_NAME or common_name.startswith(f"{SERVICE_NAME}-")


def _unusable(path: Path, error: OSError, wanted: str) -> MoorageError:
    cause = "" if isinstance(error, ssl.SSLError) else f" ({error.strerror})"
    return MoorageError(Reason.INVALID_FIELD, f"cannot be read as {wanted}{cause}.", subject=str(path))


def authority_at(path: Path) -> bytes:
    try:
        ssl.create_default_context(cafile=path)
        return path.read_bytes()
    except OSError as error:
        raise _unusable(path, error, "a CA certificate in PEM") from None


@dataclass(frozen=True, slots=True, repr=False)
class Certificates:
    ca: bytes
    certificate: bytes
    key: bytes
    # A name in the certificate, which the other replicas of this service have too.
    name: str
    for_http: ssl.SSLContext

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)


class Tls:
    """Each new connection uses the files as they then are. Open connections go on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._latest = folder, _read(folder)
        self._read_at, self._last_error = time.monotonic(), ""

    def current(self) -> Certificates:
        if time.monotonic() >= self._read_at + _REREAD_S:
            self._read_at = time.monotonic()
            self._read_again()
        return self._latest

    def _read_again(self) -> None:
        latest, error_text = self._latest, ""
        try:
            contents = [(self._folder / name).read_bytes() for name in (CA, CERTIFICATE, KEY)]
            if contents != [latest.ca, latest.certificate, latest.key]:
                self._latest = _read(self._folder)
                log.info("the certificate has been renewed")
        except (MoorageError, OSError) as error:
            if (error_text := str(error)) != self._last_error:
                log.error("the new certificate cannot be used, so the last good one stays in use: %s", error_text)
        self._last_error = error_text

    def for_server(self, *, mutual: bool) -> grpc.ServerCredentials:
        def configuration() -> grpc.ServerCertificateConfiguration:
            now = self.current()
            return grpc.ssl_server_certificate_configuration([(now.key, now.certificate)], now.ca if mutual else None)

        return grpc.dynamic_ssl_server_credentials(configuration(), configuration, mutual)

    def for_http(self) -> ssl.SSLContext:
        def use_current(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
            connection.context = self.current().for_http

        context = self._latest.for_http
        context.sni_callback = use_current
        return context


def _read(folder: Path) -> Certificates:
    from cryptography import x509

    ca, context = authority_at(folder / CA), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(folder / CERTIFICATE, folder / KEY, password="")
        pem, key = (folder / CERTIFICATE).read_bytes(), (folder / KEY).read_bytes()
    except OSError as error:
        raise _unusable(folder, error, f"a certificate, {CERTIFICATE}, with its unencrypted key, {KEY}") from None
    certificate = x509.load_pem_x509_certificate(pem)
    common_names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    alternatives = [
        each.value for each in certificate.extensions if isinstance(each.value, x509.SubjectAlternativeName)
    ]
    names = [
        str(name.value) for each in alternatives for name in each if isinstance(name, x509.DNSName | x509.IPAddress)
    ]
    if not (names and any(names_a_service(str(each.value)) for each in common_names)):
        message = f'needs the common name "{SERVICE_NAME}" or "{SERVICE_NAME}-...", and a DNS name or an IP address.'
        raise MoorageError(Reason.INVALID_FIELD, message, subject=str(folder / CERTIFICATE))
    return Certificates(ca, pem, key, names[0].replace("*", SERVICE_NAME), context)
