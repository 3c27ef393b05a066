"""The fields of Kueue's kinds. A stored object does not tell its version, so each shape has every version's names."""

from moorage.manifests.fields import INT32, Field
from moorage.manifests.kubernetes_shapes import HEAD as _HEAD
from moorage.manifests.kubernetes_shapes import LABEL_SELECTOR, TAINT, TOLERATION
from moorage.manifests.quantities import exact_quantity
from moorage.manifests.shapes import Shape, Unused, names, one_of

_NO_BORROWING = "queues do not borrow or lend quota"
_NO_PREEMPTION = "running work is never preempted"
_NO_FAIR_SHARING = "work is ordered by priority and age"
_NO_CHECKS = "work is admitted without checks"
_FIRST_FIT = "the first flavor that fits is used"

_QUOTA: Shape = {
    **names("name nominalQuota"),
    "borrowingLimit": Unused(exact_quantity, _NO_BORROWING),
    "lendingLimit": Unused(exact_quantity, _NO_BORROWING),
}
_RESOURCE_GROUPS: Shape = [{"coveredResources": None, "flavors": [{"name": None, "resources": [_QUOTA]}]}]
_FAIR_SHARING = Unused({"weight": exact_quantity}, _NO_FAIR_SHARING)
_STOP_POLICY = Unused(one_of("None", "Hold", "HoldAndDrain"), "the queue keeps admitting work", ("None",))
_COHORT = Unused(Field.text, _NO_BORROWING)

_PREEMPTION: Shape = {
    "withinClusterQueue": Unused(
        one_of("Never", "LowerPriority", "LowerOrNewerEqualPriority"), _NO_PREEMPTION, ("Never",)
    ),
    "reclaimWithinCohort": Unused(one_of("Never", "LowerPriority", "Any"), _NO_PREEMPTION, ("Never",)),
    "borrowWithinCohort": {
        "policy": Unused(one_of("Never", "LowerPriority"), _NO_PREEMPTION, ("Never",)),
        "maxPriorityThreshold": Unused(lambda field: field.integer(least=-INT32 - 1), _NO_PREEMPTION),
    },
}
_FUNGIBILITY: Shape = {
    "whenCanBorrow": Unused(
        one_of("MayStopSearch", "TryNextFlavor", "Borrow"), _FIRST_FIT, ("MayStopSearch", "Borrow")
    ),
    "whenCanPreempt": Unused(one_of("MayStopSearch", "TryNextFlavor", "Preempt"), _FIRST_FIT, ("TryNextFlavor",)),
    "preference": Unused(one_of("BorrowingOverPreemption", "PreemptionOverBorrowing"), _FIRST_FIT),
}
_CLUSTER_QUEUE: Shape = {
    "resourceGroups": _RESOURCE_GROUPS,
    "namespaceSelector": LABEL_SELECTOR,
    "cohort": _COHORT,
    "cohortName": _COHORT,
    "queueingStrategy": Unused(
        one_of("BestEffortFIFO", "StrictFIFO"), "later work may pass work that cannot start", ("BestEffortFIFO",)
    ),
    "flavorFungibility": _FUNGIBILITY,
    "preemption": _PREEMPTION,
    "admissionChecks": Unused([Field.text], _NO_CHECKS),
    "admissionChecksStrategy": Unused({"admissionChecks": [names("name onFlavors")]}, _NO_CHECKS),
    "stopPolicy": _STOP_POLICY,
    "fairSharing": _FAIR_SHARING,
    "admissionScope": {
        "admissionMode": Unused(
            one_of("UsageBasedAdmissionFairSharing", "NoAdmissionFairSharing"),
            _NO_FAIR_SHARING,
            ("NoAdmissionFairSharing",),
        )
    },
    "concurrentAdmissionPolicy": Unused(
        {"migration": {"mode": None, "constraints": names("lastAcceptableFlavorName")}}, _FIRST_FIT
    ),
}
_COHORT_SPEC: Shape = {
    "parent": _COHORT,
    "parentName": _COHORT,
    "resourceGroups": Unused(_RESOURCE_GROUPS, _NO_BORROWING),
    "fairSharing": _FAIR_SHARING,
}
_FLAVOR: Shape = {**names("nodeLabels topologyName"), "nodeTaints": [TAINT], "tolerations": [TOLERATION]}

SHAPES: dict[str, Shape] = {
    "ClusterQueue": {**_HEAD, "spec": _CLUSTER_QUEUE},
    "Cohort": {**_HEAD, "spec": _COHORT_SPEC},
    "LocalQueue": {**_HEAD, "spec": {"clusterQueue": None, "stopPolicy": _STOP_POLICY, "fairSharing": _FAIR_SHARING}},
    "ResourceFlavor": {**_HEAD, "spec": _FLAVOR},
    "Topology": {**_HEAD, "spec": {"levels": [names("nodeLabel")]}},
    "WorkloadPriorityClass": _HEAD | names("description value"),
}
