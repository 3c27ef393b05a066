"""Reads what Kueue's Workload objects say, in either version."""

from moorage.manifests import keys
from moorage_k8s.client.metadata import Json, annotations_of, conditions_of, time_ms
from moorage_k8s.core.model.job_objects import GANGS_OF_ONE_OBJECT
from moorage_k8s.kinds.integration import suspendable

_REQUEUED_BY = ("PodsReadyTimeout", "AdmissionCheck")


def understood_kinds() -> set[str]:
    """The kinds of owner whose work Moorage takes over."""
    return {"Pod", *GANGS_OF_ONE_OBJECT, *suspendable()}


def owners_of(workload: Json) -> list[Json]:
    """A group of pods has one for each."""
    return list(workload["metadata"].get("ownerReferences", ()))


def is_group(workload: Json) -> bool:
    return annotations_of(workload).get(f"{keys.KUEUE}is-group-workload") == "true"


def is_finished(workload: Json) -> bool:
    return "Finished" in conditions_of(workload)


def is_active(workload: Json) -> bool:
    return bool(workload["spec"].get("active", True))


def assignments_of(workload: Json) -> list[Json]:
    """One for each pod set, while it holds quota."""
    return list((workload.get("status", {}).get("admission") or {}).get("podSetAssignments", ()))


def queued_at_ms(workload: Json, failures_keep_age: bool = False) -> int:
    """The time by which Kueue orders it among its equals."""
    eviction = conditions_of(workload).get("Evicted", {})
    requeued = eviction.get("reason") in _REQUEUED_BY[failures_keep_age:]
    return time_ms(eviction["lastTransitionTime"] if requeued else workload["metadata"]["creationTimestamp"])
