"""Tells whether Kueue's controller is active, in which case Moorage must neither be installed nor schedule."""

import asyncio
import logging
from contextlib import suppress
from functools import cache
from http import HTTPStatus

from moorage.model.errors import MoorageError, Reason
from moorage_k8s.cache.definitions import KUEUE
from moorage_k8s.client.api import DEPLOYMENTS, LEASES, Api, ApiError, Resource
from moorage_k8s.client.metadata import Json, full_name, now_ms, time_ms
from moorage_k8s.install.webhook_registration import MUTATING_WEBHOOKS

log = logging.getLogger(__name__)
_NAMESPACE, _LEASE = "kueue-system", f"c1f6bfd2.{KUEUE}"
_LABELS = "app.kubernetes.io/name=kueue"
_POLL_S, _RETRY_S = 5, 0.5


def _is_kueues(webhook: Json) -> bool:
    """Other controllers may check Kueue's kinds too, but not under the names that Kueue gives its own."""
    on_its_kinds = any(KUEUE in rule.get("apiGroups", ()) for rule in webhook.get("rules", ()))
    return on_its_kinds and webhook["name"][1:] in ("clusterqueue.kb.io", "resourceflavor.kb.io", "workload.kb.io")


async def webhooks(api: Api, resource: Resource) -> list[Json]:
    return [each for each in await api.items(resource) if any(map(_is_kueues, each.get("webhooks", ())))]


def namespaces_of(configurations: list[Json]) -> list[str]:
    """Only an administrator can name one, so a user's own Deployment cannot pass for Kueue."""
    services = (each["clientConfig"].get("service") for item in configurations for each in item["webhooks"])
    return sorted({_NAMESPACE, *(each["namespace"] for each in services if each)})


def manager_of(deployment: Json) -> Json | None:
    return next((c for c in deployment["spec"]["template"]["spec"]["containers"] if c["name"] == "manager"), None)


async def controllers(api: Api, namespaces: list[str]) -> list[Json]:
    found = [item for each in namespaces for item in await api.items(DEPLOYMENTS, each, labelSelector=_LABELS)]
    return list(filter(manager_of, found))


async def _lease_held(api: Api, namespace: str) -> str:
    spec = (await api.find(LEASES.path(namespace, _LEASE)) or {}).get("spec", {})
    until_ms = time_ms(spec.get("renewTime")) + spec.get("leaseDurationSeconds", 0) * 1000
    holder = spec.get("holderIdentity")
    return f"{holder} holds the Lease {namespace}/{_LEASE}" if holder and until_ms > now_ms() else ""


async def activity(api: Api, namespaces: list[str]) -> str:
    """What shows that Kueue's controller is active, if anything."""
    for each in await controllers(api, namespaces):
        if each["spec"].get("replicas") or each["status"].get("replicas"):
            return f"the Deployment {full_name(each)} is not scaled to 0"
    return next(filter(None, [await _lease_held(api, each) for each in namespaces]), "")


@cache
def _warn_once(message: str) -> None:
    log.warning("Cannot tell whether Kueue is active. Give the adapter the rights of deploy/rbac.yaml: %s", message)


async def refuse_if_active(api: Api) -> None:
    try:
        sign = await activity(api, namespaces_of(await webhooks(api, MUTATING_WEBHOOKS)))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        # An account from before these rights were needed goes on working.
        _warn_once(str(error))
        return
    if sign:
        message = (
            f"Kueue's controller is active: {sign}. Two schedulers would stop each other's jobs. Run Moorage with "
            "--shadow, or take the cluster over with `moorage install --from-kueue`."
        )
        raise MoorageError(Reason.OWNED_BY_SOURCE, message)


async def wait_until_clear(api: Api) -> None:
    """Returns once Kueue is known not to be active, and raises if it is."""
    while True:
        with suppress(ApiError):
            return await refuse_if_active(api)
        await asyncio.sleep(_RETRY_S)


async def keep_clear(api: Api) -> None:
    """Raises when Kueue becomes active."""
    while True:
        await asyncio.sleep(_POLL_S)
        with suppress(ApiError):
            await refuse_if_active(api)
