"""The settings with which containerd and the kubelet run in a user namespace, without cgroups of their own."""

import json
from typing import Any

from moorage_sandbox.programs import program
from moorage_sandbox.real import images
from moorage_sandbox.real.layout import GATEWAY, NodeLayout, control_plane_directory
from moorage_sandbox.real.network import CLUSTER_DOMAIN

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
CNI_FOLDER = "/run/cni-config"


def containerd() -> str:
    return f"""version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{images.BUSYBOX}"
disable_cgroup = true
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true

[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {json.dumps(str(program("bridge").parent))}
conf_dir = "{CNI_FOLDER}"
"""


def kubelet(node: NodeLayout) -> dict[str, Any]:
    authority = control_plane_directory(node.cluster_directory) / "api.crt"
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": node.address,
        "authentication": {
            "anonymous": {"enabled": False},
            "webhook": {"enabled": False},
            "x509": {"clientCAFile": str(authority)},
        },
        "authorization": {"mode": "AlwaysAllow"},
        "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
        "clusterDNS": [GATEWAY],
        "clusterDomain": CLUSTER_DOMAIN,
        "resolvConf": "",
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # Heartbeats and changes of health are reported five times as often as by default.
        "nodeLeaseDurationSeconds": 8,
        "nodeStatusUpdateFrequency": "2s",
        "nodeStatusReportFrequency": "5m",
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "makeIPTablesUtilChains": False,
        "localStorageCapacityIsolation": False,
        "oomScoreAdj": 0,
        # The images could not be pulled again, and the machine's free space is not the node's to manage.
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "1Mi"},
    }
