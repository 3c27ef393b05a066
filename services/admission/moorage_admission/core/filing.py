"""Finds the queue and bucket in which a waiting workload belongs, or why it belongs in none."""

from collections.abc import Mapping

from moorage.model.config import ObjectRef
from moorage.model.matching import selects
from moorage.model.value import fingerprint
from moorage.model.workload import Wait, WaitCause, WorkloadSpec
from moorage_admission.core.backlog import Backlog, Bucket
from moorage_admission.core.catalog import Catalog
from moorage_admission.core.flavors import options_for
from moorage_admission.core.tree import Branch, misconfigured

DEFAULT_LOCAL_QUEUE = "default"


def queue_name(spec: WorkloadSpec) -> str:
    if "/" in spec.queue:
        return spec.queue
    return f"LocalQueue/{spec.namespace}/{spec.queue or DEFAULT_LOCAL_QUEUE}"


def _held_back(spec: WorkloadSpec) -> Wait | None:
    if spec.held:
        return Wait(WaitCause.HELD, "It is held.")
    if spec.unsupported:
        return Wait(WaitCause.UNSUPPORTED, f"Moorage cannot honour {', '.join(spec.unsupported)}.")
    return None


def _forbidden(spec: WorkloadSpec, branch: Branch, catalog: Catalog) -> Wait | None:
    labels = catalog.namespace_labels(spec.namespace)
    for each in branch.path:
        selector, kind = each.queue.namespace_selector, each.queue.kind
        if kind == "LocalQueue" and each.name.split("/")[1] != spec.namespace:
            why = "it belongs to another namespace."
        elif selector is None and kind == "ClusterQueue":
            why = "it has no namespaceSelector. Set it to {} to allow every namespace."
        elif selector is not None and not selects(selector, labels):
            why = "its namespaceSelector does not match."
        else:
            continue
        message = f'Namespace "{spec.namespace}" may not use {each.name}: {why}'
        return Wait(WaitCause.NOT_ALLOWED, message, object=ObjectRef("queues", each.name))
    return None


def bucket_for(spec: WorkloadSpec, tree: Mapping[str, Branch], catalog: Catalog, backlog: Backlog) -> Bucket | Wait:
    if wait := _held_back(spec):
        return wait
    name = queue_name(spec)
    branch = tree.get(name)
    if branch is None:
        advice = "Create it." if spec.queue else "Create it, or name a queue."
        return misconfigured("queues", name, f"{name} does not exist. {advice}")
    if wait := branch.inactive or _forbidden(spec, branch, catalog):
        return wait
    if branch.holder is None or not branch.holder.nominal or branch.holder.queue.kind == "Cohort":
        return misconfigured("queues", name, f"{name} has no quota to admit work with.")
    priority = catalog.priority_of(spec)
    if priority is None:
        return misconfigured("priority_classes", spec.priority_class, f"{spec.priority_class} does not exist.")
    key = branch, priority, fingerprint(spec.pod_sets)
    if key in backlog.buckets:
        return backlog.buckets[key]
    options = options_for(spec.pod_sets, branch.holder, catalog)
    return options if isinstance(options, Wait) else Bucket(key, branch, branch.holder, options)
