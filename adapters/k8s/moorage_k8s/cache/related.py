"""Reads and keeps the objects that bear on pods without being workloads: volumes, defaults, budgets and gang sizes."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from moorage.manifests.parsing import selectors
from moorage.manifests.parsing.fields import Field
from moorage.manifests.parsing.quantities import exact_quantity, resources
from moorage.manifests.pods import never_preempts
from moorage.manifests.templates import affinity_from
from moorage.manifests.topology import constraint_keys
from moorage.model.fleet import Requirement, Selector
from moorage.model.validation import MAX_TOTAL
from moorage.model.value import Resources, replace
from moorage_k8s.cache.cluster import Cluster, ObjectFilter, has_not_started, may_wait_for_a_volume
from moorage_k8s.client.api import Resource
from moorage_k8s.client.informer import Store
from moorage_k8s.client.metadata import Json, full_name
from moorage_k8s.core import label_names
from moorage_k8s.core.model import disruptions
from moorage_k8s.core.model.affinity import both
from moorage_k8s.core.model.indexes import unindex
from moorage_k8s.core.model.job_objects import JobObject
from moorage_k8s.core.model.related_objects import (
    CsiDriver,
    Disk,
    PodDisruptionBudget,
    PodGroup,
    ResourceQuota,
    RuntimeClass,
    StorageCapacity,
    StorageClass,
    Table,
    Volume,
    VolumeClaim,
    find,
    full_names,
)
from moorage_k8s.core.workloads import resource_quotas
from moorage_k8s.kinds.pod import COSCHEDULING_GANGS, UPSTREAM_GANGS

T = TypeVar("T")

CLAIMS = Resource("", ("v1",), "persistentvolumeclaims", "PersistentVolumeClaim")
VOLUMES = Resource("", ("v1",), "persistentvolumes", "PersistentVolume")
_LIMIT_RANGES = Resource("", ("v1",), "limitranges", "LimitRange")
_RUNTIME_CLASSES = Resource("node.k8s.io", ("v1",), "runtimeclasses", "RuntimeClass")
_STORAGE_CLASSES = Resource("storage.k8s.io", ("v1",), "storageclasses", "StorageClass")
_RESOURCE_QUOTAS = Resource("", ("v1",), "resourcequotas", "ResourceQuota")
_CSI_NODES = Resource("storage.k8s.io", ("v1",), "csinodes", "CSINode")
_CSI_DRIVERS = Resource("storage.k8s.io", ("v1",), "csidrivers", "CSIDriver")
_CAPACITIES = Resource("storage.k8s.io", ("v1",), "csistoragecapacities", "CSIStorageCapacity")
_BUDGETS = Resource("policy", ("v1",), "poddisruptionbudgets", "PodDisruptionBudget")

_OLDER_CLASS = "volume.beta.kubernetes.io/storage-class"
# Older volumes say where they are in labels. Nodes now have only the newer names.
_PLACE_LABELS = {
    f"{prefix}/{place}": f"topology.kubernetes.io/{place}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for place in ("zone", "region")
}
# In-tree volumes that a CSI driver now attaches: by a volume's field, the provisioner's name and the driver.
_MIGRATED = {
    "awsElasticBlockStore": ("kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    "azureDisk": ("kubernetes.io/azure-disk", "disk.csi.azure.com"),
    "cinder": ("kubernetes.io/cinder", "cinder.csi.openstack.org"),
    "gcePersistentDisk": ("kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    "portworxVolume": ("kubernetes.io/portworx-volume", "pxd.portworx.com"),
    "vsphereVolume": ("kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
}
_DRIVER_OF_PROVISIONER = dict(_MIGRATED.values())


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


def _claim(root: Field) -> VolumeClaim:
    meta, spec = root["metadata"], root["spec"]
    return VolumeClaim(
        uid=meta["uid"].text(),
        asks=_disk(root, spec["resources"]["requests"]["storage"]),
        selector=selectors.label_selector(spec["selector"]),
        volume=spec["volumeName"].text(),
        bound=root["status"]["phase"].text() == "Bound",
        selected_node=meta["annotations"][label_names.SELECTED_NODE].text(),
        deleted=meta["deletionTimestamp"].given,
    )


def _volume(root: Field) -> Volume:
    meta, spec, labels = root["metadata"], root["spec"], root["metadata"]["labels"].texts()
    places = (
        Requirement(_PLACE_LABELS[key], "In", tuple(labels[key].split("__"))) for key in labels if key in _PLACE_LABELS
    )
    by_label = Selector(tuple(dict.fromkeys(places)))
    claim = spec["claimRef"]
    migrated = next((driver for field, (_, driver) in _MIGRATED.items() if spec[field].given), "")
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
        driver=spec["csi"]["driver"].text(migrated),
        handle=spec["csi"]["volumeHandle"].text(meta["name"].text()),
    )


def _storage_class(root: Field) -> StorageClass:
    def term(field: Field) -> Selector:
        rules = field["matchLabelExpressions"].items()
        return Selector(tuple(Requirement(r["key"].text(), "In", tuple(r["values"].value)) for r in rules))

    provisioner = root["provisioner"].text()
    return StorageClass(
        waits_for_consumer=root["volumeBindingMode"].text() == "WaitForFirstConsumer",
        provisions=provisioner != "kubernetes.io/no-provisioner",
        node_affinity=tuple(map(term, root["allowedTopologies"].items())),
        driver=_DRIVER_OF_PROVISIONER.get(provisioner, provisioner),
    )


def _attach_limits(root: Field) -> dict[str, int | None]:
    counts = {each["name"].text(): each["allocatable"]["count"] for each in root["spec"]["drivers"].items()}
    return {driver: count.integer() if count.given else None for driver, count in counts.items()}


def _csi_driver(root: Field) -> CsiDriver:
    return CsiDriver(root["spec"]["storageCapacity"].flag(), root["spec"]["preventPodSchedulingIfMissing"].flag())


def _storage_capacity(root: Field) -> StorageCapacity:
    largest = root["maximumVolumeSize"] if root["maximumVolumeSize"].given else root["capacity"]
    nodes = selectors.label_selector(root["nodeTopology"]) if root["nodeTopology"].given else None
    return StorageCapacity(root["storageClassName"].text(), nodes, int(exact_quantity(largest)) if largest.given else 0)


def _budget(root: Field) -> PodDisruptionBudget:
    """As in the Eviction API, a budget whose status is behind its spec allows nothing."""
    status, selector = root["status"], root["spec"]["selector"]
    current = status["observedGeneration"].integer() >= root["metadata"]["generation"].integer()
    allowed = status["disruptionsAllowed"].integer() if current else 0
    return PodDisruptionBudget(selectors.label_selector(selector) if selector.given else None, allowed)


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


def _pod_group(root: Field) -> PodGroup:
    spec = root["spec"]
    return PodGroup(
        least_size=max(1, spec["minMember"].integer(), spec["schedulingPolicy"]["gang"]["minCount"].integer()),
        levels=constraint_keys(spec["schedulingConstraints"]),
        never_preempts=never_preempts(spec["preemptionPolicy"]),
        nested=bool(spec["parentCompositePodGroupName"].value),
    )


def _is_in_a_gang(obj: JobObject) -> bool:
    return bool(obj.membership and obj.membership.declared_in)


class TableStore(Store, Generic[T]):
    def __init__(self, cluster: Cluster, table: Table[T], read: Callable[[Field], T], concern: ObjectFilter) -> None:
        self._cluster, self._changes = cluster, cluster.changes
        self._table, self._read, self._concern = table, read, concern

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
        else:
            unindex(self._table, namespace, name)
        if old != new:
            self._changed(key, old, new)

    def _changed(self, key: str, old: T | None, new: T | None) -> None:
        self._changes.concern(key.partition("/")[0], self._concern)


class _ClaimStore(TableStore[VolumeClaim]):
    def _changed(self, key: str, old: VolumeClaim | None, new: VolumeClaim | None) -> None:
        """A pod can be seen on its node before its claim is, which then changes what that node attaches."""
        super()._changed(key, old, new)
        for pod in self._cluster.related.neighbours.users_of(*key.split("/")):
            self._changes.node(pod.node)


class _CsiNodeStore(TableStore[dict[str, int | None]]):
    def _changed(self, key: str, old: dict[str, int | None] | None, new: dict[str, int | None] | None) -> None:
        limited = self._cluster.related.limited_drivers
        before = set(limited)
        limited += Counter(driver for driver, most in (new or {}).items() if most is not None)
        limited -= Counter(driver for driver, most in (old or {}).items() if most is not None)
        self._changes.node(key.partition("/")[2])
        drivers = self._cluster.related.csi_drivers.get("", {}).values()
        if before != limited.keys() or any(each.must_be_installed for each in drivers):
            super()._changed(key, old, new)


class _CapacityStore(TableStore[StorageCapacity]):
    def _changed(self, key: str, old: StorageCapacity | None, new: StorageCapacity | None) -> None:
        """It is in its driver's namespace, and bears on the claims of all."""
        self._changes.concern("", self._concern)


class _BudgetStore(TableStore[PodDisruptionBudget]):
    def _set(self, key: str, new: PodDisruptionBudget | None) -> None:
        """A new status cannot show the going of pods that have yet to be told."""
        if new and (old := find(self._table, *key.split("/"))):
            pods = self._cluster.pods.by_uid
            new = replace(new, spent=frozenset(uid for uid in old.spent if disruptions.counts(pods.get(uid))))
        super()._set(key, new)

    def _changed(self, key: str, old: PodDisruptionBudget | None, new: PodDisruptionBudget | None) -> None:
        self._changes.budget(key)
        if (old and old.selector) != (new and new.selector):
            super()._changed(key, old, new)


class _ResourceQuotaStore(TableStore[ResourceQuota]):
    def _changed(self, key: str, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        """What a workload counts for depends on the quota's keys and scopes, and not on its amounts."""
        self._changes.resource_quota(key)
        if not (old and new and (old.hard.keys(), old.scopes) == (new.hard.keys(), new.scopes)):
            super()._changed(key, old, new)


def stores(cluster: Cluster) -> dict[Resource, Store]:
    related = cluster.related
    gangs = {each: related.pod_groups.setdefault(each.group, {}) for each in (UPSTREAM_GANGS, COSCHEDULING_GANGS)}
    return {
        _LIMIT_RANGES: TableStore(cluster, related.default_requests, _default_requests, has_not_started),
        _RUNTIME_CLASSES: TableStore(cluster, related.runtime_classes, _runtime_class, has_not_started),
        CLAIMS: _ClaimStore(cluster, related.claims, _claim, may_wait_for_a_volume),
        _CSI_NODES: _CsiNodeStore(cluster, related.csi_nodes, _attach_limits, may_wait_for_a_volume),
        _CSI_DRIVERS: TableStore(cluster, related.csi_drivers, _csi_driver, may_wait_for_a_volume),
        _CAPACITIES: _CapacityStore(cluster, related.storage_capacities, _storage_capacity, may_wait_for_a_volume),
        VOLUMES: TableStore(cluster, related.volumes, _volume, may_wait_for_a_volume),
        _STORAGE_CLASSES: TableStore(cluster, related.storage_classes, _storage_class, may_wait_for_a_volume),
        _BUDGETS: _BudgetStore(cluster, related.budgets, _budget, bool),
        _RESOURCE_QUOTAS: _ResourceQuotaStore(cluster, related.resource_quotas, _resource_quota, bool),
        **{each: TableStore(cluster, table, _pod_group, _is_in_a_gang) for each, table in gangs.items()},
    }
