"""Hosts the admission webhook: inside `moorage up`, or as a service of its own."""

import asyncio
import base64
import logging
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from moorage.model.errors import MoorageError, Reason
from moorage.rpc.addresses import joined, split
from moorage.rpc.certificates import Certificate
from moorage_cli.servers.hosting import announce, review_tokens
from moorage_cli.servers.monitoring import monitoring, serving_http
from moorage_cli.servers.security import Security
from moorage_k8s.client.api import ApiError, connect
from moorage_k8s.install import webhook_registration
from moorage_k8s.install.install import policy_version, register_webhook
from moorage_k8s.webhook.server import Webhook

log = logging.getLogger(__name__)

# Its key never leaves the process, and each start makes another.
_DAYS = 3_650
_TRUST_EVERY_S = 5


def _context_with(certificate: Certificate) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w") as file:
        print(certificate.pem, certificate.key_pem, sep="", file=file, flush=True)
        context.load_cert_chain(file.name)
    return context


@asynccontextmanager
async def registered_webhook(kubeconfig: Path, address: str, shadow: bool) -> AsyncIterator[dict[str, str]]:
    """Gives the block its URL by name, or nothing if the cluster needs no webhook. It stays registered afterwards."""
    async with connect(kubeconfig) as api, AsyncExitStack() as stack:
        try:
            has_policies = await policy_version(api)
        except ApiError as error:
            message = f"cannot be registered: {error}. Check that the cluster is up."
            raise MoorageError(Reason.UNAVAILABLE, message, field="--webhook") from None
        if has_policies:
            log.info("The cluster serves MutatingAdmissionPolicy, so no webhook is served.")
            yield {}
            return
        host, _ = split(address, "--webhook")
        certificate = Certificate("moorage-webhook", hosts=(host,), days=_DAYS)
        serving = serving_http(Webhook(api).application(), address, "--webhook", _context_with(certificate))
        port = (await stack.enter_async_context(serving)).rpartition(":")[2]
        url = f"https://{joined(host, int(port))}"
        client_config = {"url": url, "caBundle": base64.b64encode(certificate.pem.encode()).decode()}
        await register_webhook(kubeconfig, client_config, log.info, shadow=shadow)
        yield {"webhook": url}


async def host_webhook(listen: str, http: str, secured: Security, kubeconfig: Path | None) -> None:
    assert secured.tls
    async with connect(kubeconfig) as api, AsyncExitStack() as stack:
        await review_tokens(secured, kubeconfig, stack)
        webhook = Webhook(api)
        serving = serving_http(webhook.application(), listen, "--listen", secured.tls.for_http())
        probes = monitoring(http, webhook.reaches_the_api_server, webhook.reaches_the_api_server, secured)
        announce(webhook=await stack.enter_async_context(serving), http=await stack.enter_async_context(probes))
        while True:
            try:
                await webhook_registration.trust(api, secured.tls.current().ca)
            except ApiError as error:
                api.report("have the API server trust the webhook's authority", error)
            await asyncio.sleep(_TRUST_EVERY_S)
