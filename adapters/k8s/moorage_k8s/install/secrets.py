"""Makes the Secrets that the Helm chart's pods mount, where they are missing, and renews the services' certificate."""

import base64
import secrets
from collections.abc import Sequence

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.certificates import Certificate, is_due_for_renewal
from moorage.rpc.tls import CA, CERTIFICATE, KEY, SERVICE_NAME
from moorage_k8s.client.api import APPLY_PATCH, SECRETS
from moorage_k8s.install.editing import Editor
from moorage_k8s.install.policies.policy import MADE_BY

_AUTHORITY, _TLS, _ACCESS, _ADMIN, _POSTGRES = (
    f"moorage-{each}" for each in ("ca", "tls", "access", "admin", "postgres")
)
# Clients and the API server keep the authority, so it outlasts the cluster. Postgres reads its certificate only once.
_AUTHORITY_DAYS, _DAYS = 30 * 365, 90
# The names that the certificate was made for.
_HOSTS = "hosts"


async def _read(editor: Editor, name: str) -> dict[str, str] | None:
    found = await editor.api.find(SECRETS.path(editor.api.namespace, name))
    return found and {key: base64.b64decode(value).decode() for key, value in found.get("data", {}).items()}


async def _write(editor: Editor, name: str, data: dict[str, str]) -> None:
    """By an apply, since RBAC can limit that to one name."""
    meta = {"namespace": editor.api.namespace, "name": name, "labels": {MADE_BY: "moorage"}}
    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
    item = {"apiVersion": "v1", "kind": SECRETS.kind, "metadata": meta, "data": encoded}
    await editor.api.patch(SECRETS.path(editor.api.namespace, name), item, APPLY_PATCH, force="true")
    editor.say_of([item], "written")


def _files(certificate: Certificate, authority: Certificate) -> dict[str, str]:
    return {CA: authority.pem, CERTIFICATE: certificate.pem, KEY: certificate.key_pem}


async def _authority(editor: Editor, has_certificate: bool) -> Certificate:
    if stored := await _read(editor, _AUTHORITY):
        return Certificate.read(stored[CERTIFICATE], stored[KEY])
    if has_certificate:
        message = f"was not made by the chart, or {_AUTHORITY} is gone. Name it in tls.existingSecret, or delete it."
        raise MoorageError(Reason.INVALID_FIELD, message, subject=f"Secret {editor.api.namespace}/{_TLS}")
    authority = Certificate("Moorage CA", hosts=(), days=_AUTHORITY_DAYS)
    await _write(editor, _AUTHORITY, _files(authority, authority))
    return authority


async def keep_certificate(editor: Editor, hosts: Sequence[str]) -> None:
    names = list(
        dict.fromkeys((*hosts, f"*.{editor.api.namespace}.svc", f"*.{editor.api.namespace}.svc.cluster.local"))
    )
    stored = await _read(editor, _TLS)
    authority = await _authority(editor, has_certificate=bool(stored))
    if not stored or stored.get(_HOSTS) != " ".join(names) or is_due_for_renewal(stored[CERTIFICATE]):
        certificate = Certificate(SERVICE_NAME, issuer=authority, hosts=names, days=_DAYS)
        await _write(editor, _TLS, _files(certificate, authority) | {_HOSTS: " ".join(names)})


async def keep_access(editor: Editor, access_file: dict[str, str], tokens: dict[str, str]) -> None:
    """The tokens are apart, as every service mounts the access file. They come first, so that no break loses them."""
    if await _read(editor, _ACCESS) is None:
        await _write(editor, _ADMIN, tokens)
        await _write(editor, _ACCESS, access_file)


async def keep_postgres(editor: Editor) -> None:
    if await _read(editor, _POSTGRES) is None:
        password, authority = (
            secrets.token_hex(24),
            Certificate("Moorage's Postgres CA", hosts=(), days=_AUTHORITY_DAYS),
        )
        certificate = Certificate(_POSTGRES, issuer=authority, hosts=(_POSTGRES,), days=_AUTHORITY_DAYS)
        url = f"postgresql://moorage:{password}@{_POSTGRES}/postgres"
        url += f"?sslmode=verify-full&sslrootcert=/etc/moorage/database/{CA}"
        await _write(editor, _POSTGRES, _files(certificate, authority) | {"password": password, "url": url})
