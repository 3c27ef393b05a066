"""Runs a real Kubernetes control plane on loopback, with pretend kubelets."""

import json
import os
import secrets
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import Any, Self

from moorage.model.errors import MoorageError
from moorage.rpc.certificates import Certificate, write_private
from moorage_sandbox.children import Children
from moorage_sandbox.cluster_access import ClusterAccess, Endpoint, encoded
from moorage_sandbox.host import LOOPBACK, failure, free_ports, sole_use
from moorage_sandbox.programs import program

_START_TIMEOUT_S = 120
_START_ATTEMPTS = 3
_POLL_S = 0.1
# Without node-lifecycle, which would miss the pretend nodes' heartbeats and mark them NotReady.
_CONTROLLERS = (
    "job,cronjob,ttl-after-finished,deployment,replicaset,statefulset,garbagecollector,podgc,"
    "namespace,serviceaccount,resourcequota,clusterrole-aggregation,disruption,taint-eviction-controller,"
    "persistentvolume-binder,pvc-protection,pv-protection,ephemeral-volume,resourceclaim-controller"
)
_REAL_NODE_CONTROLLERS = "nodelifecycle,endpointslice,root-ca-cert-publisher"
# The first address of the range for Services, at which pods call the API server.
_KUBERNETES_SERVICE = "10.0.0.1"
# A dead node is noticed, and its pods are deleted, sooner than Kubernetes' own 50 s and 300 s.
_NODE_GRACE_S, _DEAD_NODE_TOLERATION_S = 20, 5


class ControlPlane(ClusterAccess):
    """`with ControlPlane(directory) as cp: cp.kubeconfig`. Objects and logs stay in the directory.

    With `scheduler`, kube-scheduler runs too. Without `kubelets`, bound pods stay Pending.
    Without `mutating_policies`, that API is off, as it is by default before Kubernetes 1.36.
    `real_nodes_at` is for `RealCluster`: the address, in its private network, at which real kubelets call.
    """

    def __init__(
        self,
        directory: str | Path,
        *,
        scheduler: bool = False,
        kubelets: bool = True,
        admission_plugins: Sequence[str] = (),
        feature_gates: Sequence[str] = (),
        mutating_policies: bool = True,
        real_nodes_at: str = "",
    ) -> None:
        super().__init__(directory)
        self._admission_plugins = admission_plugins
        self._feature_gates = [f"--feature-gates={each}=true" for each in feature_gates]
        self._mutating_policies = mutating_policies
        self._with_real_nodes = bool(real_nodes_at)
        self._host = real_nodes_at or LOOPBACK
        self._with_scheduler = scheduler
        self._with_kubelets = kubelets
        self._token = secrets.token_hex(24)
        self._authority = Certificate("moorage-sandbox", hosts=sorted({LOOPBACK, self._host, _KUBERNETES_SERVICE}))
        self._children = Children(self._dir)
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        for name in ("etcd", "kube-apiserver", "kubectl"):
            program(name)
        with ExitStack() as stack:
            stack.enter_context(sole_use(self._dir))
            stack.callback(self._disconnect)
            self._write_credentials()
            stack.enter_context(self._children)
            self._start_storage_and_api()
            self._write_kubeconfig(self.kubeconfig, {"token": self._token})
            self._start_controllers_and_kubelets()
            if self._with_scheduler:
                self._start_scheduler()
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def add_nodes(self, nodes: Iterable[dict[str, Any]]) -> None:
        """Like a real kubelet, a pretend one names its version on its Node."""
        registered = {"nodeInfo": {"kubeletVersion": "pretend"}} if self._with_kubelets else {}
        super().add_nodes(node | {"status": registered | node.get("status", {})} for node in nodes)

    def restart_api_server(self) -> None:
        """Kills the API server, and returns when a new one is ready at the same address."""
        self._children.kill("kube-apiserver")
        self._start_api_server()

    def user_kubeconfig(self, user: str = "researcher", groups: Sequence[str] = ()) -> Path:
        """A kubeconfig for a user who has no rights until a role is bound to them."""
        certificate = Certificate(user, groups, issuer=self._authority)
        credentials = {
            "client-certificate-data": encoded(certificate.pem),
            "client-key-data": encoded(certificate.key_pem),
        }
        return self._write_kubeconfig(self._dir / f"kubeconfig-{secrets.token_hex(4)}", credentials)

    def process_ids(self) -> dict[str, int]:
        return self._children.process_ids()

    def _write_credentials(self) -> None:
        for name, certificate in (("api", self._authority), ("etcd", Certificate("etcd"))):
            write_private(self._dir / f"{name}.crt", certificate.pem)
            write_private(self._dir / f"{name}.key", certificate.key_pem)
        write_private(self._dir / "tokens.csv", f"{self._token},admin,admin,system:masters\n")

    def _start_storage_and_api(self) -> None:
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            self._api_port, self._etcd_port, peer_port = free_ports(3)
            self.endpoint = Endpoint(self._host, self._api_port, self._authority.pem, self._token)
            self._start_etcd(peer_port)
            try:
                self._start_api_server()
                return
            except MoorageError:
                # Another process can take a port between our choosing it and the server's binding it.
                if not attempts_left or not self._children.exited():
                    raise
                self._children.kill("kube-apiserver")
                self._children.kill("etcd")
                self._disconnect()

    def _start_etcd(self, peer_port: int) -> None:
        flags = [
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            # The write-ahead log has every change, so the database file can lag.
            "--backend-batch-interval=1s",
            "--logger=zap",
            "--log-level=warn",
            f"--listen-client-urls={_url(self._etcd_port)}",
            f"--advertise-client-urls={_url(self._etcd_port)}",
            f"--listen-peer-urls={_url(peer_port)}",
            f"--initial-advertise-peer-urls={_url(peer_port)}",
            f"--initial-cluster=default={_url(peer_port)}",
        ]
        for side in ("--", "--peer-"):
            flags += [f"{side}cert-file=etcd.crt", f"{side}key-file=etcd.key"]
            flags += [f"{side}trusted-ca-file=etcd.crt", f"{side}client-cert-auth"]
        # etcd 3.4 starts on Arm only when told to, and would take any other ETCD_ variable as a flag.
        env = {"ETCD_UNSUPPORTED_ARCH": "arm64", "GOGC": os.environ.get("GOGC", "")}
        self._children.start("etcd", [program("etcd"), *flags], env=env)

    def _start_api_server(self) -> None:
        flags = [
            f"--bind-address={self._host}",
            f"--advertise-address={self._host}",
            f"--secure-port={self._api_port}",
            f"--etcd-servers={_url(self._etcd_port)}",
            "--etcd-cafile=etcd.crt",
            "--etcd-certfile=etcd.crt",
            "--etcd-keyfile=etcd.key",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--client-ca-file=api.crt",
            "--token-auth-file=tokens.csv",
            f"--authorization-mode={'Node,RBAC' if self._with_real_nodes else 'RBAC'}",
            "--service-account-key-file=api.key",
            "--service-account-signing-key-file=api.key",
            f"--service-account-issuer={_url(self._api_port)}",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=TaintNodesByCondition",
            f"--enable-admission-plugins={','.join(self._admission_plugins)}",
        ]
        if self._mutating_policies:
            flags += [
                "--feature-gates=MutatingAdmissionPolicy=true",
                "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            ]
        if self._with_real_nodes:
            flags += [
                "--kubelet-client-certificate=api.crt",
                "--kubelet-client-key=api.key",
                "--kubelet-preferred-address-types=InternalIP",
                f"--default-not-ready-toleration-seconds={_DEAD_NODE_TOLERATION_S}",
                f"--default-unreachable-toleration-seconds={_DEAD_NODE_TOLERATION_S}",
            ]
        else:
            flags.append("--disable-admission-plugins=ServiceAccount")
        self._children.start("kube-apiserver", [program("kube-apiserver"), *flags, *self._feature_gates])
        self._wait_for("kube-apiserver", "/readyz")

    def _start_controllers_and_kubelets(self) -> None:
        flags = [
            "--kubeconfig=kubeconfig",
            f"--controllers={_CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=5000",
            "--kube-api-burst=10000",
        ]
        if self._with_real_nodes:
            flags += [
                f"--controllers={_REAL_NODE_CONTROLLERS}",
                f"--node-monitor-grace-period={_NODE_GRACE_S}s",
                "--node-monitor-period=1s",
                "--root-ca-file=api.crt",
            ]
        self._children.start(
            "kube-controller-manager", [program("kube-controller-manager"), *flags, *self._feature_gates]
        )
        if self._with_kubelets:
            self._children.start("kubelets", [sys.executable, "-P", "-m", "moorage_sandbox.kubelets", "kubeconfig"])
        # A controller makes this account, so it shows that they are at work.
        self._wait_for("kube-controller-manager", "/api/v1/namespaces/default/serviceaccounts/default")

    def _start_scheduler(self) -> None:
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": "kubeconfig", "qps": 5000, "burst": 10000},
            "leaderElection": {"leaderElect": False},
        }
        write_private(self._dir / "scheduler.json", json.dumps(config))
        flags = ["--config=scheduler.json", "--secure-port=0"]
        self._children.start("kube-scheduler", [program("kube-scheduler"), *flags, *self._feature_gates])

    def _wait_for(self, name: str, path: str) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while time.monotonic() < deadline:
            if exited := self._children.exited():
                raise failure(f"{exited[0]} exited", self._children.log(exited[0]))
            with suppress(OSError, HTTPException):
                if self.call("GET", path)[0] == HTTPStatus.OK:
                    return
            time.sleep(_POLL_S)
        raise failure(f"{name} is not ready after {_START_TIMEOUT_S} s", self._children.log(name))


def _url(port: int) -> str:
    return f"https://{LOOPBACK}:{port}"
