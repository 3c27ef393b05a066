"""Starts a cluster of real nodes, and breaks its nodes and GPUs on request."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import msgspec

from moorage.model.errors import MoorageError, Reason
from moorage.model.validation import require
from moorage_sandbox.cluster_access import ClusterAccess, Endpoint
from moorage_sandbox.host import LOOPBACK, failure, sole_use
from moorage_sandbox.programs import cache_dir, program
from moorage_sandbox.real import isolation
from moorage_sandbox.real.layout import GPU, MOST_NODES, ClusterLayout, NodeLayout
from moorage_sandbox.real.requirements import check_machine

_PROGRAMS = ("etcd", "kube-apiserver", "kubectl", "kubelet", "bridge", "coredns", "containerd", "runc", "busybox")
_START_TIMEOUT_S = 180
_POLL_S = 0.2


class RealCluster(ClusterAccess):
    """`with RealCluster(directory) as cluster: cluster.kubeconfig`. Only logs and volumes stay in the directory.

    `images` are archives that every node imports. `scheduler` and `mutating_policies` are as for `ControlPlane`.
    """

    def __init__(
        self,
        directory: str | Path,
        *,
        nodes: int = 4,
        gpus_per_node: int = 2,
        images: Sequence[Path] = (),
        scheduler: bool = False,
        mutating_policies: bool = True,
    ) -> None:
        require(1 <= nodes <= MOST_NODES, "nodes", f"is {nodes}. Give 1 to {MOST_NODES}.")
        require(gpus_per_node >= 1, "gpus_per_node", f"is {gpus_per_node}. Give 1 or more.")
        super().__init__(Path(directory).resolve())
        archives = tuple(str(each.resolve()) for each in images)
        layouts = [NodeLayout(str(self._dir), index, gpus_per_node, archives) for index in range(nodes)]
        self._layout = ClusterLayout(str(self._dir), layouts, scheduler, mutating_policies)
        self._nodes = {node.name: node for node in layouts}
        self.node_names = list(self._nodes)
        self._log = self._dir / "cluster.log"
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        check_machine(self._dir)
        for name in _PROGRAMS:
            program(name)
        with ExitStack() as stack:
            stack.enter_context(sole_use(self._dir))
            with socket.create_server((LOOPBACK, 0)) as listener:
                self._init = self._start_init(listener)
                # It exits when its input closes.
                stack.callback(self._init.communicate)
                inside = msgspec.json.decode(self._answer(), type=Endpoint)
                self.endpoint = msgspec.structs.replace(inside, host=LOOPBACK, port=listener.getsockname()[1])
            self._write_kubeconfig(self.kubeconfig, {"token": self.endpoint.token})
            self.restore(*self.node_names)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()
        self._exit.close()

    def kill_node(self, name: str) -> None:
        """As a power cut: its kubelet and containers end at once, and nobody tells the API server."""
        self._ask(f"kill {self._node(name).name}")

    def fail_gpu(self, node: str, device: str, error: str = "the GPU has fallen off the bus") -> None:
        """Marks a device such as `gpu-0` unhealthy. A container that holds it can read the error."""
        files = self._node(node).gpu_files
        if device not in files:
            raise MoorageError(Reason.NOT_FOUND, f"{node} has no GPU {device!r}. It has {', '.join(files)}.")
        files[device].write_text(error)

    def fail_allocations(self, node: str, error: str = "the driver does not answer") -> None:
        """The node stays Ready with all its GPUs, and its kubelet rejects every pod that asks for one."""
        self._node(node).allocation_error_file.write_text(error)

    def restore(self, *names: str) -> None:
        """Undoes the faults above, and returns when the nodes are Ready with all their GPUs."""
        nodes = [self._node(name) for name in names]
        for node in nodes:
            for file in (*node.gpu_files.values(), node.allocation_error_file):
                file.write_text("")
            self._ask(f"start {node.name}")
        deadline = time.monotonic() + _START_TIMEOUT_S
        while late := [node for node in nodes if not self._is_ready(node)]:
            for name in self._ask("check").split():
                raise failure(f"{name} stopped", self._node(name).directory / "node.log")
            if time.monotonic() > deadline:
                raise failure(f"{late[0].name} is not ready after {_START_TIMEOUT_S} s", _last_log(late[0]))
            time.sleep(_POLL_S)

    def add_shared_volume(self, name: str, access_mode: str = "ReadWriteMany") -> Path:
        """Makes a PersistentVolume that every node can mount, for a claim with no class. Returns its folder."""
        folder = self._dir / "volumes" / name
        spec = {"capacity": {"storage": "1Ti"}, "accessModes": [access_mode], "hostPath": {"path": str(folder)}}
        volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}
        self.kubectl("create", "--filename=-", stdin=json.dumps(volume))
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        return folder

    def _node(self, name: str) -> NodeLayout:
        if name not in self._nodes:
            raise MoorageError(Reason.NOT_FOUND, f"There is no node {name!r}. There are {', '.join(self._nodes)}.")
        return self._nodes[name]

    def _is_ready(self, node: NodeLayout) -> bool:
        for item in json.loads(self.read(f"/api/v1/nodes?fieldSelector=metadata.name={node.name}"))["items"]:
            conditions = {each["type"]: each["status"] for each in item["status"].get("conditions", ())}
            has_gpus = item["status"].get("allocatable", {}).get(GPU) == str(node.gpus)
            tainted = any(each["key"].startswith("node.kubernetes.io/") for each in item["spec"].get("taints", ()))
            return conditions.get("Ready") == "True" and has_gpus and not tainted
        return False

    def _start_init(self, listener: socket.socket) -> subprocess.Popen[str]:
        for node in self._nodes.values():
            node.directory.mkdir(exist_ok=True)
        arguments = msgspec.json.encode(self._layout).decode(), str(listener.fileno())
        # No proxy can be reached from the private network, and the machine's temporary folder is read-only there.
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"TMPDIR": "/run", "MOORAGE_CACHE_DIR": str(cache_dir())}
        with self._log.open("w") as log:
            return isolation.start_in_user_namespace(
                isolation.as_first_process("moorage_sandbox.real.cluster_init", *arguments),
                stderr=log,
                env=environment,
                pass_fds=[listener.fileno()],
            )

    def _ask(self, request: str) -> str:
        with suppress(BrokenPipeError):
            print(request, file=self._init.stdin, flush=True)
        return self._answer()

    def _answer(self) -> str:
        assert self._init.stdout
        if line := self._init.stdout.readline():
            return line
        raise failure("The real nodes stopped", self._log)


def _last_log(node: NodeLayout) -> Path:
    kubelet_log = node.directory / "kubelet.log"
    return kubelet_log if kubelet_log.exists() else node.directory / "node.log"
