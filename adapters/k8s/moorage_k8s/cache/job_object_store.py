"""Takes the objects of one kind of workload into the adapter's copy of the cluster."""

from collections.abc import Iterable

from moorage_k8s.cache.cluster import Cluster
from moorage_k8s.client.informer import Store
from moorage_k8s.client.metadata import Json, controller_of
from moorage_k8s.kinds import INTEGRATIONS
from moorage_k8s.kinds.integration import Integration, is_elastic_job
from moorage_k8s.kinds.reading import read_object


class JobObjectStore(Store):
    def __init__(self, cluster: Cluster, integration: Integration) -> None:
        self._cluster = cluster
        self._integration = integration
        # For an object that is several job objects: their keys, by its own.
        self._parts: dict[str, list[str]] = {}

    def key(self, item: Json) -> str:
        return self._integration.key(item)

    def stored(self) -> Iterable[str]:
        kind, parts = self._integration.resource.kind, {key for each in self._parts.values() for key in each}
        whole = (key for key, obj in self._cluster.objects.by_key.items() if obj.subject.kind == kind)
        return [*self._parts, *(key for key in whole if key not in parts)]

    def put(self, item: Json) -> None:
        cluster, integration, key = self._cluster, self._integration, self.key(item)
        if "ownerReferences" in item["metadata"]:
            self._give_to_owner(item)
        if integration.companion:
            cluster.companions.owners[key] = item
            item = cluster.companions.joined(integration, item)
        if not integration.is_queued(item):
            self._retire(key, but=[])
            return
        before = cluster.objects.by_key.get(key)
        parts = integration.split(item, read_object(integration, item, before))
        for each in parts:
            cluster.put_object(each)
        if (part_keys := [each.key for each in parts]) != [key]:
            self._retire(key, but=part_keys)
            self._parts[key] = part_keys

    def _give_to_owner(self, item: Json) -> None:
        controller, companions = controller_of(item), self._cluster.companions
        kind = INTEGRATIONS.get(controller.get("kind", ""))
        if kind and kind.companion == self._integration.resource.kind:
            companions.put(controller["uid"], item)
            if owner := companions.owners.get(controller["uid"]):
                JobObjectStore(self._cluster, kind).put(owner)

    def _retire(self, key: str, but: list[str]) -> None:
        for each in {key, *self._parts.pop(key, ())}.difference(but):
            self._cluster.retire(each)

    def drop(self, key: str) -> None:
        if (owner := self._cluster.companions.drop(key)) and is_elastic_job(owner):
            JobObjectStore(self._cluster, INTEGRATIONS[owner["kind"]]).put(owner)
        self._retire(key, but=[])
