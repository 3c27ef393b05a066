"""The fields of Kueue's kinds. A stored object does not tell its version, so each shape has every version's names."""

from moorage.manifests.kubernetes_shapes import HEAD as _HEAD
from moorage.manifests.kubernetes_shapes import LABEL_SELECTOR, TAINT, TOLERATION
from moorage.manifests.parsing.durations import duration_ms
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.shapes import Shape, Unused, names

NO_BLOCKING = "each gang has its own nodes, so none waits for another to start"
_ONE_CLUSTER = "work runs in this cluster alone"

# Kinds of which nothing takes effect, and what happens in their place.
UNUSED_KINDS = {
    "MultiKueueCluster": _ONE_CLUSTER,
    "MultiKueueConfig": _ONE_CLUSTER,
    "Workload": "Moorage reads the Job itself",
}

_QUOTA = names("name nominalQuota borrowingLimit lendingLimit")
_RESOURCE_GROUPS: Shape = [{"coveredResources": None, "flavors": [{"name": None, "resources": [_QUOTA]}]}]
_WEIGHTED: dict[str, Shape] = {"fairSharing": names("weight")}
FUNGIBILITY = names("whenCanBorrow whenCanPreempt preference")

_CLUSTER_QUEUE: Shape = {
    **names("cohort cohortName queueingStrategy stopPolicy"),
    **_WEIGHTED,
    "resourceGroups": _RESOURCE_GROUPS,
    "namespaceSelector": LABEL_SELECTOR,
    "flavorFungibility": FUNGIBILITY,
    "preemption": {
        **names("withinClusterQueue reclaimWithinCohort"),
        "borrowWithinCohort": names("policy maxPriorityThreshold"),
    },
    "admissionScope": names("admissionMode"),
    "admissionChecks": [Field.text],
    "admissionChecksStrategy": {"admissionChecks": [names("name onFlavors")]},
    "concurrentAdmissionPolicy": Unused(
        {"migration": {"mode": None, "constraints": names("lastAcceptableFlavorName")}},
        "work stays in the flavor that admitted it",
    ),
}
_FLAVOR: Shape = {**names("nodeLabels topologyName"), "nodeTaints": [TAINT], "tolerations": [TOLERATION]}
_ADMISSION_CHECK: Shape = {
    "controllerName": None,
    "parameters": names("apiGroup kind name"),
    "retryDelayMinutes": Unused(Field.integer, "retryStrategy of the ProvisioningRequestConfig sets the pause", (15,)),
}
_PROVISIONER: Shape = {
    **names("provisioningClassName parameters managedResources podSetMergePolicy"),
    "retryStrategy": names("backoffLimitCount backoffBaseSeconds backoffMaxSeconds"),
    "podSetUpdates": {"nodeSelector": [names("key valueFromProvisioningClassDetail")]},
}

SHAPES: dict[str, Shape] = {
    "AdmissionCheck": {**_HEAD, "spec": _ADMISSION_CHECK},
    "ClusterQueue": {**_HEAD, "spec": _CLUSTER_QUEUE},
    "Cohort": {**_HEAD, "spec": {**names("parent parentName"), **_WEIGHTED, "resourceGroups": _RESOURCE_GROUPS}},
    "LocalQueue": {**_HEAD, "spec": names("clusterQueue stopPolicy") | _WEIGHTED},
    "ProvisioningRequestConfig": {**_HEAD, "spec": _PROVISIONER},
    "ResourceFlavor": {**_HEAD, "spec": _FLAVOR},
    "Topology": {**_HEAD, "spec": {"levels": [names("nodeLabel")]}},
    "WorkloadPriorityClass": _HEAD | names("description value"),
}

OF_THE_PROCESS = names(
    """clientConnection controller featureGates health internalCertManagement leaderElection metrics namespace
    pprofBindAddress queueVisibility tls visibilityServer webhook"""
)
_AS_WRITTEN = Unused(None, "requests count as they are written")
_BY_LABEL = "a Job is queued by its label, or by a LocalQueue named default"

CONFIGURATION: Shape = {
    **names("apiVersion kind metadata"),
    **dict.fromkeys(OF_THE_PROCESS, Unused(None, "it sets up Kueue's own process")),
    "fairSharing": names("enable preemptionStrategies"),
    "admissionFairSharing": names("usageHalfLifeTime usageSamplingInterval resourceWeights"),
    "waitForPodsReady": {
        **names("enable timeout recoveryTimeout"),
        "requeuingStrategy": names("timestamp backoffLimitCount backoffBaseSeconds backoffMaxSeconds"),
        "blockAdmission": Unused(Field.flag, NO_BLOCKING, (False,)),
        "unscheduledTimeout": Unused(duration_ms, "timeout alone limits a start", ("0s",)),
    },
    "objectRetentionPolicies": {
        "workloads": {
            "afterFinished": None,
            "afterDeactivatedByKueue": Unused(duration_ms, "Moorage deletes no Job"),
        }
    },
    "manageJobsWithoutQueueName": Unused(Field.flag, _BY_LABEL, (False,)),
    "managedJobsNamespaceSelector": Unused(LABEL_SELECTOR, _BY_LABEL),
    "integrations": Unused(None, "the kinds that Moorage runs are fixed"),
    "multiKueue": Unused(None, _ONE_CLUSTER),
    "resources": {
        "deviceClassMappings": [{**names("name deviceClassNames"), "sources": Unused(None, "each device counts once")}],
        **dict.fromkeys(("excludeResourcePrefixes", "quotaCheckStrategy", "transformations"), _AS_WRITTEN),
    },
}
