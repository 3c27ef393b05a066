"""Withdraws Moorage's orders for nodes when it leaves a cluster, except those whose nodes have running pods."""

from collections.abc import Iterable
from functools import partial

from moorage_k8s.client.api import PODS
from moorage_k8s.client.metadata import Json, annotations_of, conditions_of, controller_of, labels_of
from moorage_k8s.controllers.provisioning import REQUESTS, TEMPLATES
from moorage_k8s.controllers.provisioning_requests import ORDER
from moorage_k8s.core import label_names
from moorage_k8s.install.editing import Editor
from moorage_k8s.kueue.survey import is_bound, is_of_a_job

# A namespace, and the name of an order in it.
_Order = tuple[str, str]


def _order_of(item: Json) -> _Order:
    return item["metadata"]["namespace"], labels_of(item)[ORDER]


def _consumers(pods: Iterable[Json]) -> dict[_Order, list[Json]]:
    """Owner references to the work that is on each order's nodes. A pod that is terminating may be saving its work."""
    owners: dict[_Order, dict[str, Json]] = {}
    for pod in pods:
        annotations, meta = annotations_of(pod), pod["metadata"]
        has_a_node = is_bound(pod) or label_names.NODE in annotations
        finished = pod["status"].get("phase") in ("Succeeded", "Failed")
        if label_names.CONSUMES in annotations and has_a_node and not finished:
            owner = controller_of(pod) if is_of_a_job(pod) else pod | meta
            reference = {key: owner[key] for key in ("apiVersion", "kind", "name", "uid")}
            owners.setdefault((meta["namespace"], annotations[label_names.CONSUMES]), {})[owner["uid"]] = reference
    return {order: list(references.values()) for order, references in owners.items()}


def _give_owners(consumers: dict[_Order, list[Json]], item: Json) -> None:
    item["metadata"]["ownerReferences"] = consumers[_order_of(item)]


async def withdraw_orders(editor: Editor) -> None:
    """What stays is given owners, so that Kubernetes deletes it with the work."""
    requests = await editor.api.items(REQUESTS, labelSelector=ORDER)
    templates = await editor.api.items(TEMPLATES, labelSelector=ORDER)
    consumers = _consumers(await editor.api.items(PODS) if requests else ())
    # Anyone can annotate a pod, so only a request that has had its nodes can be in use.
    in_use = {_order_of(each) for each in requests if "Provisioned" in conditions_of(each)} & consumers.keys()
    for items in (requests, templates):
        await editor.for_each((each for each in items if _order_of(each) not in in_use), editor.delete, "deleted")
        kept = (each for each in items if _order_of(each) in in_use)
        await editor.edit_all(kept, partial(_give_owners, consumers), "stays until the work on its nodes is deleted")
