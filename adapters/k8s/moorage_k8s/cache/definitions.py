"""Kueue's and Moorage's kinds of configuration, and minimal definitions of them for clusters that have none."""

from moorage.manifests.configuration import native
from moorage_k8s.client.api import Resource
from moorage_k8s.client.metadata import Json

KUEUE = "kueue.x-k8s.io"
_NATIVE, _NATIVE_VERSION = native.VERSION.split("/")
_BETA = ("v1beta2", "v1beta1")

LOCAL_QUEUES = Resource(KUEUE, _BETA, "localqueues", "LocalQueue", optional=True)
SETTINGS = Resource(_NATIVE, (_NATIVE_VERSION,), "settings", "Settings", optional=True)
RESOURCES = (
    Resource(KUEUE, (*_BETA, "v1alpha1"), "topologies", "Topology", optional=True),
    Resource(KUEUE, _BETA, "resourceflavors", "ResourceFlavor", optional=True),
    Resource(KUEUE, (*_BETA, "v1alpha1"), "cohorts", "Cohort", optional=True),
    Resource(KUEUE, _BETA, "clusterqueues", "ClusterQueue", optional=True),
    LOCAL_QUEUES,
    Resource(KUEUE, _BETA, "workloadpriorityclasses", "WorkloadPriorityClass", optional=True),
    Resource(KUEUE, _BETA, "provisioningrequestconfigs", "ProvisioningRequestConfig", optional=True),
    Resource(KUEUE, _BETA, "admissionchecks", "AdmissionCheck", optional=True),
    Resource(_NATIVE, (_NATIVE_VERSION,), "queues", "Queue", optional=True),
    Resource(_NATIVE, (_NATIVE_VERSION,), "routes", "Route", optional=True),
    SETTINGS,
)
WORKLOADS = Resource(KUEUE, _BETA, "workloads", "Workload", optional=True)
DECLARED_KINDS = Resource(_NATIVE, (_NATIVE_VERSION,), "integrations", "Integration", optional=True)
# Those that `install` defines.
DEFINED = (*RESOURCES, WORKLOADS, DECLARED_KINDS)
_SHORT_NAMES = {"Workload": ["kwl", "wl"], "ResourceFlavor": ["rf"], "ClusterQueue": ["cq"], "LocalQueue": ["lq"]}
_ACTIVE = {"name": "Active", "type": "string", "jsonPath": '.status.conditions[?(@.type=="Active")].status'}
_QUEUE_COLUMNS = [
    _ACTIVE,
    {"name": "Pending", "type": "integer", "jsonPath": ".status.pendingWorkloads"},
    {"name": "Admitted", "type": "integer", "jsonPath": ".status.admittedWorkloads"},
]
_COLUMNS = dict.fromkeys(("ClusterQueue", "LocalQueue", "Queue"), _QUEUE_COLUMNS) | {"AdmissionCheck": [_ACTIVE]}
_COLUMNS["Workload"] = [
    {"name": "Queue", "type": "string", "jsonPath": ".spec.queueName"},
    {"name": "Reserved in", "type": "string", "jsonPath": ".status.admission.clusterQueue"},
    *(
        {"name": each, "type": "string", "jsonPath": f'.status.conditions[?(@.type=="{each}")].status'}
        for each in ("Admitted", "Finished")
    ),
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
]


def definition_name(resource: Resource) -> str:
    return f"{resource.plural}.{resource.group}"


def definition(resource: Resource) -> Json:
    """A CustomResourceDefinition that stores whatever it is given. Moorage's readers do the checking."""
    versions = [
        {
            "name": version,
            "served": True,
            "storage": version == resource.versions[0],
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            "subresources": {"status": {}},
            "additionalPrinterColumns": _COLUMNS.get(resource.kind, []),
        }
        for version in resource.versions
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": definition_name(resource),
            "labels": {"app.kubernetes.io/managed-by": "moorage"},
        },
        "spec": {
            "group": resource.group,
            "scope": "Namespaced" if resource in (LOCAL_QUEUES, WORKLOADS) else "Cluster",
            "names": {
                "plural": resource.plural,
                "kind": resource.kind,
                "shortNames": _SHORT_NAMES.get(resource.kind, []),
            },
            "conversion": {"strategy": "None"},
            "versions": versions,
        },
    }


def stored_version(definition: Json) -> str:
    return str(next(each["name"] for each in definition["spec"]["versions"] if each["storage"]))
