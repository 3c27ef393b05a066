"""The Kubernetes adapter: mirrors a cluster to admission, and carries admission's decisions out."""

import asyncio
from functools import partial
from pathlib import Path

from moorage.rpc.channels import channel
from moorage.rpc.tls import Tls
from moorage.v1 import admission_pb2_grpc
from moorage_k8s.cache import stores
from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.cache.declared_kinds import run_with_declared_kinds
from moorage_k8s.client.api import Api, connect
from moorage_k8s.client.events import Events
from moorage_k8s.client.informer import Freshness
from moorage_k8s.client.leader_election import lead
from moorage_k8s.controllers.hold_labels import HoldLabels
from moorage_k8s.controllers.provisioning import provision
from moorage_k8s.controllers.queue_status import write_queue_status
from moorage_k8s.controllers.scale_down import ScaleDownGuard
from moorage_k8s.controllers.unschedulable import UnschedulablePods
from moorage_k8s.controllers.utilisation import Utilisation
from moorage_k8s.install import kueue_check
from moorage_k8s.reconciler.context import Controller, ControllerContext
from moorage_k8s.reconciler.restart import follow_cluster, run_with_restarts, syncing_with
from moorage_k8s.reconciler.session import Reconciler
from moorage_k8s.reconciler.writes import Writer
from moorage_k8s.workload_objects.mirror import mirror_workloads


class Adapter:
    def __init__(
        self,
        kubeconfig: Path | None,
        admission: str,
        prometheus: str = "",
        sample_s: float = 60,
        tls: Tls | None = None,
    ) -> None:
        """With no kubeconfig, it uses the service account of the pod that it runs in."""
        self._kubeconfig, self._admission, self._tls = kubeconfig, admission, tls
        self._syncing = syncing_with(admission)
        self._controllers: list[Controller] = [self._note_sync, provision, write_queue_status]
        if prometheus:
            self._controllers.append(Utilisation(prometheus, sample_s))
        self._api: Api | None = None
        self._synced = False

    @property
    def ready(self) -> bool:
        """Whether it stands by, or else is in step with the cluster and admission, and no call keeps failing."""
        api = self._api
        return api is not None and (api.stands_by or self._synced) and not api.failures.lasting

    async def _note_sync(self, context: ControllerContext) -> None:
        context.api.failures.succeeded(self._syncing)
        self._synced = True
        try:
            await asyncio.Future()
        finally:
            self._synced = False

    async def run(self) -> None:
        """Works until cancelled, through any outage of the API server or of admission. Raises if Kueue is active."""
        async with connect(self._kubeconfig) as api, channel(self._admission, self._tls) as link:
            self._api = api
            await lead(api, partial(self._work, api, admission_pb2_grpc.AdmissionStub(link)))

    async def _work(self, api: Api, stub: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        await kueue_check.wait_until_clear(api)
        await run_with_declared_kinds(api, partial(self._follow, api, stub))

    async def _follow(self, api: Api, stub: "admission_pb2_grpc.AdmissionAsyncStub") -> None:
        events, freshness = Events(api), Freshness()
        cluster = Cluster(events)
        writer = Writer(api, cluster)
        controllers: list[Controller] = [
            *self._controllers,
            HoldLabels(cluster),
            ScaleDownGuard(cluster),
            UnschedulablePods(writer),
            partial(mirror_workloads, cluster),
        ]
        reconciling = run_with_restarts(
            lambda: Reconciler(api, cluster, writer, stub, controllers).run(), api, freshness, self._syncing
        )
        beside = events.run(), kueue_check.keep_clear(api)
        await follow_cluster(api, stores.all_stores(cluster), freshness, reconciling, *beside)
