"""Makes the Node objects of a pretend GKE fleet."""

from itertools import product
from typing import Any

_CAPACITY = {"cpu": "224", "memory": "2944Gi", "nvidia.com/gpu": "8", "pods": "110"}


def gke_nodes(blocks: int, subblocks: int, hosts: int, nodes_per_host: int = 1) -> list[dict[str, Any]]:
    """Each count is per parent. Node `b0-s1-h2-n0` is in block `b0`, subblock `b0-s1`, host `b0-s1-h2`."""
    places = product(range(blocks), range(subblocks), range(hosts), range(nodes_per_host))
    return [_node(f"b{b}", f"b{b}-s{s}", f"b{b}-s{s}-h{h}", f"b{b}-s{s}-h{h}-n{n}") for b, s, h, n in places]


def _node(block: str, subblock: str, host: str, name: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {
                "cloud.google.com/gce-topology-block": block,
                "cloud.google.com/gce-topology-subblock": subblock,
                "cloud.google.com/gce-topology-host": host,
                "cloud.google.com/gke-nodepool": "gpu-pool",
                "kubernetes.io/hostname": name,
            },
        },
        "spec": {"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]},
        "status": {
            "capacity": dict(_CAPACITY),
            "allocatable": dict(_CAPACITY),
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
        },
    }
