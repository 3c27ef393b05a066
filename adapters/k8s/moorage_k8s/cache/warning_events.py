"""Follows the warning events that say why pods are not created or do not start. No status of theirs says so."""

import asyncio
import logging
from contextlib import aclosing

import msgspec

from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.client.api import Api, ApiError
from moorage_k8s.client.events import EVENTS
from moorage_k8s.client.metadata import Json, now_ms
from moorage_k8s.core.model.related_objects import WarningEvent
from moorage_k8s.core.reconcile.slow_starts import CREATION_REFUSED, START_BLOCKED
from moorage_k8s.kinds import INTEGRATIONS

log = logging.getLogger(__name__)

_WATCH_S, _RETRY_S = 300, 5
# Kubernetes drops most events about an object that has had many, so an old one may be all there is to go by.
_KEPT_MS = 2 * 3_600_000
_MESSAGE_CHARACTERS = 500


def _controller_key(about: Json, namespace: str) -> str:
    """The key of the queued object behind the controller that an event is about."""
    owners = (each for each in INTEGRATIONS.values() if each.pod_owner == about.get("kind"))
    keys = (each.key_of_pod_owner(namespace, about.get("name", "")) for each in owners)
    return next(filter(None, keys), "") or str(about.get("uid", ""))


def take(cluster: Cluster, event: Json) -> None:
    """Whoever may write an event can name any uid in it, so it counts only within its own namespace."""
    reason, about, namespace = event.get("reason"), event.get("involvedObject", {}), event["metadata"]["namespace"]
    pod = cluster.pods.by_uid.get(about.get("uid", ""))
    obj = cluster.objects.by_key.get(_controller_key(about, namespace))
    if reason in START_BLOCKED and pod and pod.key and pod.namespace == namespace:
        key, concerned = pod.uid, pod.key
    elif reason in CREATION_REFUSED and obj and obj.subject.namespace == namespace:
        key = concerned = obj.key
    else:
        return
    before, at_ms = cluster.related.warning_events.get(key), now_ms()
    first_at_ms = before.first_at_ms if before and before.reason == reason else at_ms
    message = event.get("message", "")[:_MESSAGE_CHARACTERS]
    cluster.related.warning_events[key] = WarningEvent(reason, message, first_at_ms, at_ms)
    cluster.changes.key(concerned)


async def _watch(api: Api, cluster: Cluster) -> None:
    """Starts at the present. Listing every event would be costly, and a lasting problem is reported again."""
    version = (await api.get(EVENTS.path(), limit="1"))["metadata"]["resourceVersion"]
    query = {
        "watch": "true",
        "fieldSelector": "type=Warning",
        "resourceVersion": version,
        "timeoutSeconds": str(_WATCH_S),
    }
    async with aclosing(api.watch(EVENTS.path(), query, _WATCH_S + _RETRY_S)) as batches:
        async for lines in batches:
            for change in map(msgspec.json.decode, lines):
                if change["type"] in ("ADDED", "MODIFIED"):
                    take(cluster, change["object"])


async def follow(api: Api, cluster: Cluster) -> None:
    """Runs until cancelled. Scheduling does not depend on it, so a failure only makes it try again."""
    warning_events = cluster.related.warning_events
    while True:
        try:
            await _watch(api, cluster)
        except ApiError as error:
            log.debug("Warning events cannot be watched: %s", error)
        for key in [key for key, each in warning_events.items() if each.last_at_ms < now_ms() - _KEPT_MS]:
            del warning_events[key]
        await asyncio.sleep(_RETRY_S)
