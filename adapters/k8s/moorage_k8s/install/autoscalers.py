"""Tells which autoscaler a cluster has."""

from moorage_k8s.client.api import DEFINITIONS, Api

# The cluster autoscaler writes this, also where a cloud runs it out of sight.
_STATUS = "/api/v1/namespaces/kube-system/configmaps/cluster-autoscaler-status"


async def find_autoscaler(api: Api) -> str:
    """Its name in a sentence, or empty."""
    if await api.find(_STATUS):
        return "the cluster autoscaler"
    return "Karpenter" if await api.find(DEFINITIONS.path(name="nodepools.karpenter.sh")) else ""
