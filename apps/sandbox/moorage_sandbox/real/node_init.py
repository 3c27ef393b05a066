"""The first process of a node's namespaces. It starts containerd, the kubelet and the device plugin."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from moorage_sandbox.children import Children
from moorage_sandbox.host import failure
from moorage_sandbox.programs import program
from moorage_sandbox.real import isolation, network, node_config
from moorage_sandbox.real.device_plugin import KUBELET_SOCKET
from moorage_sandbox.real.layout import NodeLayout, image_archive

_POLL_S = 0.05


def _isolate(node: NodeLayout) -> None:
    isolation.require_first_process()
    isolation.protect_sysctls()
    isolation.mount_private_folders()
    # containerd and the kubelet share pods' mounts with containers. The cluster's namespace is not a peer.
    isolation.mount("--make-rshared", "/")
    socket.sethostname(node.name)
    network.bring_up_loopback()


def _start_containerd(node: NodeLayout, children: Children) -> None:
    Path(node_config.CNI_FOLDER).mkdir()
    Path(node_config.CNI_FOLDER, "pods.conf").write_text(json.dumps(network.pod_network_config(node)))
    (node.directory / "containerd.toml").write_text(node_config.containerd())
    path = os.pathsep.join([str(program("containerd").parent), str(program("runc").parent), os.environ["PATH"]])
    children.start("containerd", [program("containerd"), "--config=containerd.toml"], os.environ | {"PATH": path})
    _wait_for(Path(node_config.CONTAINERD_SOCKET), children)
    for archive in (str(image_archive(node.cluster_directory)), *node.images):
        subprocess.run([program("ctr"), "--namespace=k8s.io", "images", "import", archive], check=True)


def _start_kubelet(node: NodeLayout, children: Children) -> None:
    (node.directory / "kubelet.json").write_text(json.dumps(node_config.kubelet(node)))
    flags = ["--config=kubelet.json", f"--kubeconfig={node.directory / 'kubeconfig'}", f"--node-ip={node.address}"]
    children.start("kubelet", [program("kubelet"), *flags])
    # A kubelet that starts removes the sockets of device plugins.
    _wait_for(KUBELET_SOCKET, children)


def _wait_for(path: Path, children: Children) -> None:
    while not path.exists():
        if exited := children.exited():
            sys.exit(str(failure(f"{exited[0]} exited", children.log(exited[0]))))
        time.sleep(_POLL_S)


def _reap_until_a_child_exits(children: Children) -> None:
    """containerd's shims leave their parent, so they end as children of this process."""
    names = {process_id: name for name, process_id in children.process_ids().items()}
    while True:
        process_id, _ = os.wait()
        if name := names.get(process_id):
            sys.exit(str(failure(f"{name} exited", children.log(name))))


def _run(encoded_node: str) -> None:
    node = msgspec.json.decode(encoded_node, type=NodeLayout)
    _isolate(node)
    with Children(node.directory) as children:
        _start_containerd(node, children)
        _start_kubelet(node, children)
        plugin = [sys.executable, "-P", "-m", "moorage_sandbox.real.device_plugin", encoded_node]
        children.start("device-plugin", plugin)
        _reap_until_a_child_exits(children)


if __name__ == "__main__":
    _run(sys.argv[1])
