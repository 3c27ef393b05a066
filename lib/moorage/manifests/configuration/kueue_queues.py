"""Reads Cohorts, ClusterQueues and LocalQueues."""

from moorage.manifests.configuration import kueue_checks
from moorage.manifests.configuration.parts import Parts, Table, plain_name, word
from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import INT32, Field
from moorage.manifests.parsing.quantities import quantity, weight
from moorage.model.config import FlavorQuota, Fungibility, Preemption, Quota, Reach, ResourceGroup, Sharing, StopPolicy
from moorage.model.validation import MAX_TOTAL

stop_policy = word({"None": StopPolicy.UNSPECIFIED, "Hold": StopPolicy.HOLD, "HoldAndDrain": StopPolicy.DRAIN})
is_strict = word({"BestEffortFIFO": False, "StrictFIFO": True})
_REACH = {"Never": Reach.UNSPECIFIED, "LowerPriority": Reach.LOWER}
reach_within = word(_REACH | {"LowerOrNewerEqualPriority": Reach.LOWER_OR_NEWER})
reach_to_reclaim = word(_REACH | {"Any": Reach.ANY})
_SCOPE = word({"NoAdmissionFairSharing": Sharing.UNSPECIFIED, "UsageBasedAdmissionFairSharing": Sharing.USAGE})


def _amount(field: Field, resource: str) -> int:
    """People write a huge number to mean no limit, so one that is too large to store is taken as the largest."""
    return min(quantity(field, resource, limit=None), MAX_TOTAL)


def quota_from(parts: Parts, path: str, resource: str, nominal: Field, borrowing: Field, lending: Field) -> Quota:
    parts.origins |= {path: nominal, f"{path}.borrowing_limit": borrowing, f"{path}.lending_limit": lending}
    limits = (_amount(limit, resource) if limit.given else None for limit in (borrowing, lending))
    return Quota(resource, _amount(nominal, resource), *limits)


def _flavor_quota(parts: Parts, path: str, field: Field, covered: tuple[str, ...]) -> FlavorQuota:
    quotas = []
    for index, each in enumerate(field["resources"].required().items()):
        amounts = each["nominalQuota"], each["borrowingLimit"], each["lendingLimit"]
        quotas.append(quota_from(parts, f"{path}.quotas[{index}]", each["name"].required().text(), *amounts))
    if sorted(quota.resource for quota in quotas) != sorted(covered):
        raise field["resources"].error(f"must list each of coveredResources once: {', '.join(covered)}.")
    return FlavorQuota(field["name"].required().text(), tuple(quotas))


def _resource_group(parts: Parts, path: str, field: Field) -> ResourceGroup:
    covered = field["coveredResources"].required().names()
    flavors = enumerate(field["flavors"].required().items())
    return ResourceGroup(tuple(_flavor_quota(parts, f"{path}.flavors[{n}]", each, covered) for n, each in flavors))


def _take_quota(parts: Parts, listed: Field) -> None:
    groups = (_resource_group(parts, f"resource_groups[{n}]", each) for n, each in enumerate(listed.items()))
    parts.set("resource_groups", tuple(groups), listed)


def _take_parent(parts: Parts, newer: Field, older: Field) -> None:
    if newer.text() and older.text() and newer.value != older.value:
        raise older.error(f"is the older name of {newer.path}, and differs from it. Keep one.")
    field = newer if newer.text() else older
    if field.text():
        parts.set("parent", f"Cohort/{plain_name(field)}", field)


def _preemption(field: Field) -> Preemption:
    borrowing = field["borrowWithinCohort"]
    allowed = borrowing["policy"].choice("Never", "LowerPriority") == "LowerPriority"
    threshold = borrowing["maxPriorityThreshold"]
    highest = threshold.integer(least=-INT32 - 1)
    return Preemption(
        within=reach_within(field["withinClusterQueue"]),
        reclaim=reach_to_reclaim(field["reclaimWithinCohort"]),
        while_borrowing=allowed,
        max_borrowing_victim=highest if allowed and threshold.given else None,
    )


def fungibility(field: Field) -> Fungibility:
    looks_on = field["whenCanBorrow"].choice("MayStopSearch", "TryNextFlavor", "Borrow") == "TryNextFlavor"
    stops = field["whenCanPreempt"].choice("MayStopSearch", "TryNextFlavor", "Preempt") in ("MayStopSearch", "Preempt")
    preference = field["preference"].choice("BorrowingOverPreemption", "PreemptionOverBorrowing")
    if preference and (stops or not looks_on):
        raise field["preference"].error("needs whenCanBorrow and whenCanPreempt to be TryNextFlavor. Set both.")
    return Fungibility(looks_on, stops, preference == "PreemptionOverBorrowing")


_WEIGHT: Table = {"weight": ("weight", weight)}
_STOP: Table = {"stopPolicy": ("stop_policy", stop_policy)}
_CLUSTER_QUEUE: Table = {
    **_STOP,
    "namespaceSelector": ("namespace_selector", selectors.label_selector),
    "queueingStrategy": ("strict_fifo", is_strict),
    "preemption": ("preemption", _preemption),
    "flavorFungibility": ("fungibility", fungibility),
    "admissionScope": ("sharing", lambda scope: _SCOPE(scope["admissionMode"])),
}


def take_cohort(parts: Parts) -> None:
    spec = parts.root["spec"]
    _take_parent(parts, spec["parentName"], spec["parent"])
    _take_quota(parts, spec["resourceGroups"])
    parts.take(spec["fairSharing"], _WEIGHT)


def take_cluster_queue(parts: Parts) -> None:
    spec = parts.root["spec"]
    _take_parent(parts, spec["cohortName"], spec["cohort"])
    _take_quota(parts, spec["resourceGroups"])
    parts.take(spec, _CLUSTER_QUEUE)
    kueue_checks.take_check_rules(parts)
    parts.take(spec["fairSharing"], _WEIGHT)
    parts.origins["preemption.while_borrowing"] = spec["preemption"]["borrowWithinCohort"]["policy"]


def take_local_queue(parts: Parts) -> None:
    spec = parts.root["spec"]
    parts.set("parent", f"ClusterQueue/{plain_name(spec['clusterQueue'])}", spec["clusterQueue"])
    parts.take(spec, _STOP)
    parts.take(spec["fairSharing"], _WEIGHT)
