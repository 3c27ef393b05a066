"""The private network: a bridge that joins the nodes, routes to their pods, and DNS."""

import json
import subprocess
from pathlib import Path
from typing import Any

from moorage_sandbox.programs import program
from moorage_sandbox.real.layout import GATEWAY, NODE_PREFIX_BITS, NodeLayout

CLUSTER_DOMAIN = "cluster.local"
_BRIDGE = "nodes"
_DEFAULT_ROUTE = [{"dst": "0.0.0.0/0"}]


def bring_up_loopback() -> None:
    _ip("link", "set", "lo", "up")


def create_bridge() -> None:
    _ip("link", "add", _BRIDGE, "type", "bridge")
    # Otherwise the bridge takes a node's hardware address, and changes it when that node dies.
    _ip("link", "set", _BRIDGE, "address", "02:00:00:00:00:01", "up")
    _ip("address", "add", f"{GATEWAY}/{NODE_PREFIX_BITS}", "dev", _BRIDGE)


def take_address(address: str) -> None:
    _ip("address", "replace", f"{address}/32", "dev", "lo")


def connect(node: NodeLayout, process_id: int) -> None:
    """Gives that process's network namespace the node's address, and routes the node's pods to it."""
    addresses = [{"address": f"{node.address}/{NODE_PREFIX_BITS}", "gateway": GATEWAY}]
    config = _bridge_config(_BRIDGE, {"type": "static", "addresses": addresses, "routes": _DEFAULT_ROUTE})
    request = {
        "CNI_COMMAND": "ADD",
        "CNI_CONTAINERID": node.name,
        "CNI_NETNS": f"/proc/{process_id}/ns/net",
        "CNI_IFNAME": "eth0",
        "CNI_PATH": str(program("bridge").parent),
    }
    done = subprocess.run([program("bridge")], input=json.dumps(config), env=request, capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"Cannot connect {node.name}: {' '.join(done.stdout.split())}")
    _ip("route", "replace", node.pod_subnet, "via", node.address)


def pod_network_config(node: NodeLayout) -> dict[str, Any]:
    return _bridge_config("pods", {"type": "host-local", "subnet": node.pod_subnet, "routes": _DEFAULT_ROUTE})


def dns_config(kubeconfig: Path) -> str:
    """CoreDNS answers for the cluster's own names, and asks no other server."""
    return f"""{CLUSTER_DOMAIN} {{
    bind {GATEWAY}
    errors
    kubernetes {CLUSTER_DOMAIN} {{
        kubeconfig "{kubeconfig}" sandbox
    }}
}}
"""


def _bridge_config(name: str, addressing: dict[str, Any]) -> dict[str, Any]:
    """As a gateway, the bridge also turns forwarding on in its namespace."""
    return {
        "cniVersion": "0.4.0",
        "name": name,
        "type": "bridge",
        "bridge": name,
        "isGateway": True,
        "ipam": addressing,
    }


def _ip(*args: str) -> None:
    subprocess.run([program("busybox"), "ip", *args], check=True)
