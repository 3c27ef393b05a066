"""Reads and keeps the objects that bear on pods without being workloads: volumes, defaults, budgets and gang sizes."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from moorage.manifests import selectors
from moorage.manifests.fields import Field
from moorage.manifests.quantities import exact_quantity, resources
from moorage.manifests.templates import affinity_from
from moorage.model.fleet import Requirement, Selector
from moorage.model.validation import MAX_TOTAL
from moorage.model.value import Resources, replace
from moorage_k8s import marks
from moorage_k8s.api import Resource
from moorage_k8s.cluster import Cluster, Concern
from moorage_k8s.core import disruptions, resource_quotas
from moorage_k8s.core.affinity import both
from moorage_k8s.core.parts import Part
from moorage_k8s.core.surroundings import (
    Budget,
    Claim,
    Disk,
    ResourceQuota,
    RuntimeClass,
    StorageClass,
    Table,
    Volume,
    find,
    full_names,
)
from moorage_k8s.fields import Json, full_name
from moorage_k8s.kinds.pod import COSCHEDULING_GANGS, UPSTREAM_GANGS
from moorage_k8s.watches import Store

T = TypeVar("T")

CLAIMS = Resource("", ("v1",), "persistentvolumeclaims", "PersistentVolumeClaim")
VOLUMES = Resource("", ("v1",), "persistentvolumes", "PersistentVolume")
_LIMIT_RANGES = Resource("", ("v1",), "limitranges", "LimitRange")
_RUNTIME_CLASSES = Resource("node.k8s.io", ("v1",), "runtimeclasses", "RuntimeClass")
_STORAGE_CLASSES = Resource("storage.k8s.io", ("v1",), "storageclasses", "StorageClass")
_RESOURCE_QUOTAS = Resource("", ("v1",), "resourcequotas", "ResourceQuota")
_BUDGETS = Resource("policy", ("v1",), "poddisruptionbudgets", "PodDisruptionBudget")

_OLDER_CLASS = "volume.beta.kubernetes.io/storage-class"
# Older volumes say where they are in labels. Nodes now have only the newer names.
_PLACE_LABELS = {
    f"{prefix}/{place}": f"topology.kubernetes.io/{place}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for place in ("zone", "region")
}


def _default_requests(root: Field) -> Resources:
    limits = (each for each in root["spec"]["limits"].items() if each["type"].text() == "Container")
    return {name: amount for each in limits for name, amount in resources(each["defaultRequest"]).items()}


def _runtime_class(root: Field) -> RuntimeClass:
    where = root["scheduling"]
    overhead = resources(root["overhead"]["podFixed"])
    return RuntimeClass(overhead, where["nodeSelector"].texts(), selectors.tolerations(where["tolerations"]))


def _disk(root: Field, size: Field) -> Disk:
    spec = root["spec"]
    storage_class = root["metadata"]["annotations"][_OLDER_CLASS].text() or spec["storageClassName"].text()
    access = frozenset(each.text() for each in spec["accessModes"].items())
    return Disk(storage_class, int(exact_quantity(size)), access, spec["volumeMode"].text("Filesystem"))


def _claim(root: Field) -> Claim:
    meta, spec = root["metadata"], root["spec"]
    return Claim(
        uid=meta["uid"].text(),
        asks=_disk(root, spec["resources"]["requests"]["storage"]),
        selector=selectors.label_selector(spec["selector"]),
        volume=spec["volumeName"].text(),
        bound=root["status"]["phase"].text() == "Bound",
        selected_node=meta["annotations"][marks.SELECTED_NODE].text(),
        deleted=meta["deletionTimestamp"].given,
    )


def _volume(root: Field) -> Volume:
    meta, spec, labels = root["metadata"], root["spec"], root["metadata"]["labels"].texts()
    places = (
        Requirement(_PLACE_LABELS[key], "In", tuple(labels[key].split("__"))) for key in labels if key in _PLACE_LABELS
    )
    by_label = Selector(tuple(dict.fromkeys(places)))
    claim = spec["claimRef"]
    return Volume(
        version=meta["resourceVersion"].text(),
        offers=_disk(root, spec["capacity"]["storage"]),
        labels=labels,
        node_affinity=both(
            affinity_from(spec["nodeAffinity"]["required"]), (by_label,) if by_label.requirements else ()
        ),
        available=root["status"]["phase"].text() == "Available"
        and not (meta["deletionTimestamp"].given or claim["uid"].given),
        kept_for=(claim["namespace"].text(), claim["name"].text()) if claim.given else None,
    )


def _storage_class(root: Field) -> StorageClass:
    def term(field: Field) -> Selector:
        rules = field["matchLabelExpressions"].items()
        return Selector(tuple(Requirement(r["key"].text(), "In", tuple(r["values"].value)) for r in rules))

    return StorageClass(
        waits_for_consumer=root["volumeBindingMode"].text() == "WaitForFirstConsumer",
        provisions=root["provisioner"].text() != "kubernetes.io/no-provisioner",
        node_affinity=tuple(map(term, root["allowedTopologies"].items())),
    )


def _budget(root: Field) -> Budget:
    """As in the Eviction API, a budget whose status is behind its spec allows nothing."""
    status, selector = root["status"], root["spec"]["selector"]
    current = status["observedGeneration"].integer() >= root["metadata"]["generation"].integer()
    allowed = status["disruptionsAllowed"].integer() if current else 0
    return Budget(selectors.label_selector(selector) if selector.given else None, allowed)


def _resource_quota(root: Field) -> ResourceQuota:
    def amounts(field: Field) -> Resources:
        keys = (key for key in field.value or () if resource_quotas.limits_pods(key))
        units = {key: 1000 if key.rpartition(".")[2] == "cpu" else 1 for key in keys}
        return {key: min(int(exact_quantity(field[key]) * unit), MAX_TOTAL) for key, unit in units.items()}

    spec = root["spec"]
    named = (Requirement(each.text(), "Exists") for each in spec["scopes"].items())
    selected = (
        Requirement(each["scopeName"].text(), each["operator"].text(), tuple(each["values"].value or ()))
        for each in spec["scopeSelector"]["matchExpressions"].items()
    )
    return ResourceQuota(amounts(spec["hard"]), amounts(root["status"]["used"]), Selector((*named, *selected)))


def _least_size(root: Field) -> int:
    spec = root["spec"]
    return max(1, spec["minMember"].integer(), spec["schedulingPolicy"]["gang"]["minCount"].integer())


def _has_not_started(part: Part) -> bool:
    return not (part.seat or (part.switch and part.switch.attempt))


def _may_wait_for_a_volume(part: Part) -> bool:
    """Outside a Job, the claims are those of pods that exist already."""
    return _has_not_started(part) and (not part.switch or any(each.claims for each in part.templates))


def _is_in_a_gang(part: Part) -> bool:
    return bool(part.membership and part.membership.declared_in)


class _TableStore(Generic[T]):
    def __init__(self, cluster: Cluster, table: Table[T], read: Callable[[Field], T], concern: Concern) -> None:
        self._changes, self._table, self._read, self._concern = cluster.changes, table, read, concern

    def key(self, item: Json) -> str:
        return full_name(item)

    def stored(self) -> Iterable[str]:
        return full_names(self._table)

    def put(self, item: Json) -> None:
        self._set(self.key(item), self._read(Field(item)))

    def drop(self, key: str) -> None:
        self._set(key, None)

    def _set(self, key: str, new: T | None) -> None:
        namespace, _, name = key.partition("/")
        old = find(self._table, namespace, name)
        if new is not None:
            self._table.setdefault(namespace, {})[name] = new
        elif old is not None:
            del self._table[namespace][name]
            if not self._table[namespace]:
                del self._table[namespace]
        self._changed(key, old, new)

    def _changed(self, key: str, old: T | None, new: T | None) -> None:
        if old != new:
            self._changes.concern(key.partition("/")[0], self._concern)


class _BudgetStore(_TableStore[Budget]):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, cluster.around.budgets, _budget, bool)
        self._pods = cluster.pods.by_uid

    def _set(self, key: str, new: Budget | None) -> None:
        """A new status cannot show the going of pods that have yet to be told."""
        if new and (old := find(self._table, *key.split("/"))):
            new = replace(new, spent=frozenset(uid for uid in old.spent if disruptions.counts(self._pods.get(uid))))
        super()._set(key, new)

    def _changed(self, key: str, old: Budget | None, new: Budget | None) -> None:
        self._changes.budget(key)
        if (old and old.selector) != (new and new.selector):
            super()._changed(key, old, new)


class _ResourceQuotaStore(_TableStore[ResourceQuota]):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster, cluster.around.resource_quotas, _resource_quota, bool)

    def _changed(self, key: str, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        """What a workload counts for depends on the quota's keys and scopes, and not on its amounts."""
        self._changes.resource_quota(key)
        if not (old and new and (old.hard.keys(), old.scopes) == (new.hard.keys(), new.scopes)):
            super()._changed(key, old, new)


def stores(cluster: Cluster) -> dict[Resource, Store]:
    around = cluster.around
    gangs = {each: around.gang_sizes.setdefault(each.group, {}) for each in (UPSTREAM_GANGS, COSCHEDULING_GANGS)}
    return {
        _LIMIT_RANGES: _TableStore(cluster, around.default_requests, _default_requests, _has_not_started),
        _RUNTIME_CLASSES: _TableStore(cluster, around.runtime_classes, _runtime_class, _has_not_started),
        CLAIMS: _TableStore(cluster, around.claims, _claim, _may_wait_for_a_volume),
        VOLUMES: _TableStore(cluster, around.volumes, _volume, _may_wait_for_a_volume),
        _STORAGE_CLASSES: _TableStore(cluster, around.storage_classes, _storage_class, _may_wait_for_a_volume),
        _BUDGETS: _BudgetStore(cluster),
        _RESOURCE_QUOTAS: _ResourceQuotaStore(cluster),
        **{each: _TableStore(cluster, table, _least_size, _is_in_a_gang) for each, table in gangs.items()},
    }
