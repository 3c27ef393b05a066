"""Reasons that follow from a workload and its queue alone. They keep it out of the backlog."""

from moorage.model.config import ObjectRef
from moorage.model.matching import selects
from moorage.model.quantities import shown_duration
from moorage.model.workload import Wait, WaitCause, Workload, WorkloadSpec
from moorage.store.catalog import Catalog
from moorage.store.queue_tree import QueueNode


def held_back(workload: Workload) -> Wait | None:
    spec, status = workload.spec, workload.status
    if spec.origin and not status.cluster:
        return Wait(WaitCause.INCOMPLETE, "It is a copy of a hub's Job, and the hub has not given it to this cluster.")
    if status.held and status.held_for:
        return Wait(WaitCause.HELD, f"{status.held_for} It is held until `moorage release` puts it back in line.")
    if status.held and status.failures and status.retry_at_ms:
        last = f" {status.stop.message}" if status.stop else ""
        return Wait(WaitCause.HELD, f"It is held after {status.failures} failed attempts in a row.{last}")
    if spec.held or status.held:
        return Wait(WaitCause.HELD, f"It is held by {status.held_by}." if status.held_by else "It is held.")
    if spec.awaits:
        return Wait(WaitCause.INCOMPLETE, spec.awaits)
    if status.moving_to:
        return Wait(WaitCause.VICTIMS_LEAVING, "It is being moved, and waits for its new nodes to come free.")
    if spec.unsupported:
        return Wait(WaitCause.UNSUPPORTED, f"Moorage cannot honour {', '.join(spec.unsupported)}.")
    if status.retry_at_ms and status.stop:
        return Wait(WaitCause.BACKING_OFF, f"It is backing off after attempt {status.attempt}. {status.stop.message}")
    return None


def above_min_runtime_cap(spec: WorkloadSpec, queue: QueueNode) -> Wait | None:
    asked_ms, cap_ms = spec.min_runtime_ms or 0, queue.run_terms.max_min_runtime_ms
    if asked_ms <= cap_ms or not cap_ms:
        return None
    asked, cap = shown_duration(asked_ms), shown_duration(cap_ms)
    message = f"A minimum runtime of {asked} is above the cap of {cap} in {queue.name}. Ask for less."
    return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", queue.name))


def above_max_grace(spec: WorkloadSpec, queue: QueueNode) -> Wait | None:
    if not spec.source or spec.grace_ms <= queue.run_terms.max_grace_ms:
        return None
    asked, most = shown_duration(spec.grace_ms), shown_duration(queue.run_terms.max_grace_ms)
    message = f"A termination grace period of {asked} is above the maxGrace of {most} in {queue.name}. Ask for less."
    return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", queue.name))


def _is_for_people_only(queue: QueueNode) -> bool:
    """A cluster's work is let in by its namespace. A queue that names members and no namespace would take anyone's."""
    for config in (each.config for each in queue.path):
        if config.kind == "LocalQueue" or config.namespace_selector is not None:
            return False
        if config.members:
            return True
    return False


def _forbidden(namespace: str, queue: QueueNode, catalog: Catalog) -> Wait | None:
    for each in queue.path:
        selector, kind = each.config.namespace_selector, each.config.kind
        if kind == "LocalQueue" and each.name.split("/")[1] != namespace:
            why = "it belongs to another namespace."
        elif selector is None and kind == "ClusterQueue":
            why = "it has no namespaceSelector. Set it to {} to allow every namespace."
        elif selector and selector.requirements and not selects(selector, catalog.namespace_labels(namespace)):
            why = "its namespaceSelector does not match."
        else:
            continue
        message = f'Namespace "{namespace}" may not use {each.name}: {why}'
        return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", each.name))
    return None


def not_allowed_in(spec: WorkloadSpec, queue: QueueNode, catalog: Catalog) -> Wait | None:
    if wait := _forbidden(spec.namespace, queue, catalog):
        return wait
    if spec.source and _is_for_people_only(queue):
        message = f'Namespace "{spec.namespace}" may not use {queue.name}: it has members. List its namespaces too.'
        return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", queue.name))
    return None
