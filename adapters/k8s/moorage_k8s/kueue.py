"""Kueue's kinds of configuration, and minimal definitions of them for clusters that have none."""

from moorage_k8s.api import Resource
from moorage_k8s.fields import Json

GROUP = "kueue.x-k8s.io"
_BETA = ("v1beta2", "v1beta1")

RESOURCES = (
    Resource(GROUP, (*_BETA, "v1alpha1"), "topologies", "Topology", optional=True),
    Resource(GROUP, _BETA, "resourceflavors", "ResourceFlavor", optional=True),
    Resource(GROUP, (*_BETA, "v1alpha1"), "cohorts", "Cohort", optional=True),
    Resource(GROUP, _BETA, "clusterqueues", "ClusterQueue", optional=True),
    Resource(GROUP, _BETA, "localqueues", "LocalQueue", optional=True),
    Resource(GROUP, _BETA, "workloadpriorityclasses", "WorkloadPriorityClass", optional=True),
)
_SHORT_NAMES = {"ResourceFlavor": ["rf"], "ClusterQueue": ["cq"], "LocalQueue": ["lq"]}


def definition(resource: Resource) -> Json:
    """A CustomResourceDefinition that stores whatever it is given. Moorage's readers do the checking."""
    versions = [
        {
            "name": version,
            "served": True,
            "storage": version == resource.versions[0],
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
            "subresources": {"status": {}},
        }
        for version in resource.versions
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{resource.plural}.{GROUP}",
            "labels": {"app.kubernetes.io/managed-by": "moorage"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if resource.kind == "LocalQueue" else "Cluster",
            "names": {
                "plural": resource.plural,
                "kind": resource.kind,
                "shortNames": _SHORT_NAMES.get(resource.kind, []),
            },
            "conversion": {"strategy": "None"},
            "versions": versions,
        },
    }
