"""Works out what a workload's pods will count for against the ResourceQuotas of their namespace."""

from collections import Counter
from typing import Any

from moorage.manifests.pods import pod_requests
from moorage.model.admission import NamespaceQuota
from moorage.model.fleet import PodSet, Requirement
from moorage.model.matching import holds
from moorage.model.value import Resources
from moorage.model.workload import NamespaceQuotaUse, WorkloadSpec
from moorage_k8s.core.model.job_objects import Template, WorkloadOwner
from moorage_k8s.core.model.related_objects import RelatedObjects, ResourceQuota

_POD_COUNTS = ("pods", "count/pods")
# A quota may limit the requests of these under their bare names too.
_BARE = ("cpu", "memory", "ephemeral-storage")


def limits_pods(key: str) -> bool:
    about_sizes = key in _BARE or key.startswith(("requests.", "limits.", "hugepages-"))
    return key in _POD_COUNTS or (about_sizes and key != "requests.storage")


def name_of(namespace: str, name: str) -> str:
    return f"ResourceQuota {namespace}/{name}"


def for_admission(namespace: str, name: str, quota: ResourceQuota | None) -> NamespaceQuota | None:
    return NamespaceQuota(name_of(namespace, name), quota.hard, quota.used) if quota and quota.hard else None


def _limits(sizes: dict[str, Any]) -> Resources:
    def only_limits(holder: dict[str, Any]) -> dict[str, Any]:
        return holder | {"resources": {"limits": (holder.get("resources") or {}).get("limits")}}

    containers = {field: list(map(only_limits, sizes.get(field, ()))) for field in ("containers", "initContainers")}
    return pod_requests(only_limits(sizes) | containers | {"overhead": None})


def _is_in_scope(scope: Requirement, pod_set: PodSet, template: Template) -> bool:
    best_effort = not (pod_set.requests.get("cpu") or pod_set.requests.get("memory"))
    match scope.key:
        case "PriorityClass":
            return holds(scope, template.priority_class or None)
        case "Terminating" | "NotTerminating":
            return template.has_deadline == (scope.key == "Terminating")
        case "BestEffort" | "NotBestEffort":
            return best_effort == (scope.key == "BestEffort")
    return False


def _one_pod(key: str, pod_set: PodSet, template: Template) -> int:
    if key in _POD_COUNTS:
        return 1
    if key.startswith("limits."):
        return _limits(template.sizes or {}).get(key.removeprefix("limits."), 0)
    return pod_set.requests.get(key.removeprefix("requests."), 0)


def uses(
    related: RelatedObjects, owner: WorkloadOwner, spec: WorkloadSpec, created: bool
) -> tuple[NamespaceQuotaUse, ...]:
    """Only of the pods that are created once it is admitted. All others have passed the quotas already."""
    quotas = related.resource_quotas.get(spec.namespace)
    if not (quotas and owner.spec and owner.suspendable):
        return ()
    created_by_others = {obj.key for obj in owner.objects if not obj.suspend_state}
    pods: Counter[str] = Counter()
    for group in owner.replica_groups:
        if created_by_others.isdisjoint(group.controller_keys):
            pods[group.pod_set] += group.demand.at_once or 0
    templates = dict(zip((each.name for each in owner.spec.pod_sets), owner.templates, strict=True))
    found = []
    for name, quota in sorted(quotas.items()):
        amounts: Counter[str] = Counter()
        for pod_set in (each for each in spec.pod_sets if each.name in templates):
            template = templates[pod_set.name]
            if all(_is_in_scope(scope, pod_set, template) for scope in quota.scopes.requirements):
                count = min(pods[pod_set.name], pod_set.min_count or pod_set.count)
                amounts.update({key: count * _one_pod(key, pod_set, template) for key in quota.hard})
        if +amounts:
            found.append(NamespaceQuotaUse(name_of(spec.namespace, name), dict(+amounts), created))
    return tuple(found)
