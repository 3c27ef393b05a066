"""The first process of the cluster's namespaces. It runs the control plane, DNS, Services and the nodes.

It prints the API server's endpoint, and then answers each line of its input, such as `kill node-1`, with the
names of the nodes that have stopped by themselves.
When its owner closes that input or dies, it exits, and the kernel ends every process, mount and network device.
"""

import os
import select
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import msgspec
import psutil
import uvloop

from moorage.model.errors import MoorageError
from moorage_sandbox.children import Children
from moorage_sandbox.control_plane import ControlPlane
from moorage_sandbox.programs import program
from moorage_sandbox.real import images, isolation, network
from moorage_sandbox.real.layout import GATEWAY, ClusterLayout, NodeLayout, control_plane_directory, image_archive
from moorage_sandbox.real.relay import relay
from moorage_sandbox.real.services import proxy_services

_POLL_S = 0.01


class _Nodes:
    def __init__(self, nodes: list[NodeLayout], control_plane: ControlPlane) -> None:
        self._layouts = {node.name: node for node in nodes}
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        for node in nodes:
            kubeconfig = control_plane.user_kubeconfig(f"system:node:{node.name}", ["system:nodes"])
            kubeconfig.replace(node.directory / "kubeconfig")

    def start(self, name: str) -> None:
        if name in self._running:
            return
        node = self._layouts[name]
        command = isolation.as_first_process("moorage_sandbox.real.node_init", msgspec.json.encode(node).decode())
        with (node.directory / "node.log").open("w") as log:
            unshare = self._running[name] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        # It has a child once it has made the namespaces.
        while not psutil.Process(unshare.pid).children() and unshare.poll() is None:
            time.sleep(_POLL_S)
        network.connect(node, unshare.pid)

    def kill(self, name: str) -> None:
        """Returns when no process of the node is left."""
        if unshare := self._running.pop(name, None):
            if unshare.poll() is None:
                for first_process in psutil.Process(unshare.pid).children():
                    first_process.kill()
            unshare.wait()

    def exited(self) -> list[str]:
        return [name for name, unshare in self._running.items() if unshare.poll() is not None]


def _exit_with_owner() -> None:
    """Even while the main thread waits for a server to start. A hang-up is reported without being asked for."""
    hang_up = select.poll()
    hang_up.register(sys.stdin, 0)
    hang_up.poll()
    os._exit(0)


def _isolate(directory: Path) -> None:
    isolation.require_first_process()
    isolation.make_machine_read_only(but=directory)
    isolation.protect_sysctls()
    isolation.mount_private_folders()
    # These would be the large files that a killed owner leaves.
    isolation.mount_in_memory(control_plane_directory(directory) / "etcd")
    isolation.mount_in_memory(image_archive(directory).parent)
    network.bring_up_loopback()
    network.create_bridge()


def _obey(nodes: _Nodes) -> None:
    for line in sys.stdin:
        match line.split():
            case ["start", name]:
                nodes.start(name)
            case ["kill", name]:
                nodes.kill(name)
        print(*nodes.exited(), flush=True)


def _run(layout: ClusterLayout, listener: socket.socket) -> None:
    directory = Path(layout.directory)
    threading.Thread(target=_exit_with_owner, daemon=True).start()
    _isolate(directory)
    images.write_archive(image_archive(directory), images.stand_ins())
    with (
        ControlPlane(
            control_plane_directory(directory),
            kubelets=False,
            scheduler=layout.scheduler,
            mutating_policies=layout.mutating_policies,
            real_nodes_at=GATEWAY,
        ) as control_plane,
        Children(directory) as children,
    ):
        (directory / "Corefile").write_text(network.dns_config(control_plane.kubeconfig))
        children.start("coredns", [program("coredns"), "-conf=Corefile"])
        endpoint = control_plane.endpoint
        for server in (relay(listener, endpoint.host, endpoint.port), proxy_services(control_plane)):
            threading.Thread(target=uvloop.run, args=[server], daemon=True).start()
        print(msgspec.json.encode(endpoint).decode(), flush=True)
        _obey(_Nodes(layout.nodes, control_plane))


if __name__ == "__main__":
    try:
        _run(msgspec.json.decode(sys.argv[1], type=ClusterLayout), socket.socket(fileno=int(sys.argv[2])))
    except (MoorageError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
