"""The adapter of shadow mode. It only reads, so it takes no Lease, and one of it is enough."""

import asyncio
from pathlib import Path

from moorage.model.config import Settings, ref_of
from moorage.model.errors import MoorageError
from moorage.rpc.channels import channel
from moorage.rpc.tls import Tls
from moorage.v1 import admission_pb2_grpc
from moorage_k8s.cache.declared_kinds import read_declarations
from moorage_k8s.cache.definitions import DECLARED_KINDS
from moorage_k8s.client.api import Api, ApiError, connect
from moorage_k8s.client.informer import Freshness
from moorage_k8s.core.model.objects import Subject
from moorage_k8s.install import kueue_check
from moorage_k8s.install.webhook_registration import MUTATING_WEBHOOKS
from moorage_k8s.kinds import use_declarations
from moorage_k8s.kueue import presence
from moorage_k8s.reconciler.restart import follow_cluster, run_with_restarts, syncing_with
from moorage_k8s.shadow.session import ShadowReconciler
from moorage_k8s.shadow.view import View

_CONFIGURATION = Subject(kind="Configuration", name="of Kueue")
_CONFIGURATION_S = 30


async def _read_configuration(api: Api, view: View) -> bool:
    """False if the API server is away. A Settings object in the cluster takes the place of Kueue's."""
    settings: Settings | None = None
    try:
        namespaces = kueue_check.namespaces_of(await kueue_check.webhooks(api, MUTATING_WEBHOOKS))
        found = await presence.configuration(api, namespaces)
        use_declarations(read_declarations(await api.items(DECLARED_KINDS))[0])
        warnings = ["It was not found."]
        if found:
            _, settings, ignored = found
            warnings = [f"{each.field} {each.message}" for each in ignored]
    except (ApiError, MoorageError) as error:
        if isinstance(error, ApiError) and error.retryable:
            return False
        warnings = [f"None of it is honoured, as it cannot be read: {error}"]
    cluster = view.cluster
    view.warnings.set(_CONFIGURATION, warnings)
    if settings and (ref := ref_of(settings)) not in cluster.subjects and settings != cluster.config.get(ref):
        cluster.set_config(ref, settings)
    cluster.changes.any.set()
    return True


class ShadowAdapter:
    def __init__(self, kubeconfig: Path | None, admission: str, tls: Tls | None = None) -> None:
        self._kubeconfig, self._admission, self._tls = kubeconfig, admission, tls
        self._freshness = Freshness()
        self._api: Api | None = None

    @property
    def ready(self) -> bool:
        return self._freshness.fresh.is_set() and self._api is not None and not self._api.failures.lasting

    async def run(self) -> None:
        """Works until cancelled. Raises if admission's ledger has scheduled a cluster."""
        async with connect(self._kubeconfig) as api, channel(self._admission, self._tls) as link:
            self._api, api.read_only = api, True
            view, stub = View(api), admission_pb2_grpc.AdmissionStub(link)
            freshness, syncing = self._freshness, syncing_with(self._admission)
            reporting = run_with_restarts(lambda: ShadowReconciler(view, stub).run(), api, freshness, syncing)
            await follow_cluster(api, view.stores(), freshness, self._follow_configuration(api, view), reporting)

    async def _follow_configuration(self, api: Api, view: View) -> None:
        self._freshness.set(presence.CONFIG_MAPS, False)
        while True:
            if read := await _read_configuration(api, view):
                self._freshness.set(presence.CONFIG_MAPS, True)
            await asyncio.sleep(_CONFIGURATION_S if read else 1)
