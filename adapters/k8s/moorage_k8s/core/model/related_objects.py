"""The other objects of a cluster that bear on where a pod may run, and on whether it may be evicted."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from moorage.model.fleet import Selector, Toleration
from moorage.model.value import Resources, Value
from moorage_k8s.core.model.check_answers import CheckAnswers
from moorage_k8s.core.model.devices import Devices
from moorage_k8s.core.model.neighbours import Neighbours

T = TypeVar("T")
# By namespace, which is empty for a cluster-wide kind, and then by name.
Table = dict[str, dict[str, T]]


class RuntimeClass(Value, frozen=True):
    overhead: Resources = {}
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()


class Disk(Value, frozen=True):
    """What a claim asks of a volume, or what a volume offers."""

    storage_class: str = ""
    size: int = 0
    access: frozenset[str] = frozenset()
    mode: str = ""


class VolumeClaim(Value, frozen=True):
    uid: str = ""
    asks: Disk = Disk()
    selector: Selector = Selector()
    # Set once it is asked for by name or bound.
    volume: str = ""
    bound: bool = False
    selected_node: str = ""
    deleted: bool = False


class Volume(Value, frozen=True):
    version: str = ""
    offers: Disk = Disk()
    labels: dict[str, str] = {}
    node_affinity: tuple[Selector, ...] = ()
    available: bool = False
    # The namespace and name of the claim that it is kept for.
    kept_for: tuple[str, str] | None = None
    # The CSI driver that attaches it, if any, and what that calls it.
    driver: str = ""
    handle: str = ""


class StorageClass(Value, frozen=True):
    waits_for_consumer: bool = False
    provisions: bool = False
    node_affinity: tuple[Selector, ...] = ()
    driver: str = ""


class CsiDriver(Value, frozen=True):
    # It publishes where it has room for new volumes.
    reports_capacity: bool = False
    # Its volumes may be used only on nodes where it is installed.
    must_be_installed: bool = False


class StorageCapacity(Value, frozen=True):
    storage_class: str = ""
    # None selects no node.
    nodes: Selector | None = None
    largest_volume: int = 0


class PodGroup(Value, frozen=True):
    least_size: int = 1
    # The node labels whose value all its pods must share.
    levels: tuple[str, ...] = ()
    never_preempts: bool = False
    # It is a part of a CompositePodGroup, which may have constraints of its own.
    nested: bool = False


class PodDisruptionBudget(Value, frozen=True):
    # None selects no pod.
    selector: Selector | None = None
    allowed: int = 0
    # The uids of pods that the adapter is taking away, and that the budget's status still counts.
    spent: frozenset[str] = frozenset()


class ResourceQuota(Value, frozen=True):
    # Only what limits pods.
    hard: Resources = {}
    used: Resources = {}
    # Each requirement's key is the name of a scope.
    scopes: Selector = Selector()


class WarningEvent(Value, frozen=True):
    """A warning event that has been repeated on one object. The times are the adapter's."""

    reason: str = ""
    message: str = ""
    first_at_ms: int = 0
    last_at_ms: int = 0


@dataclass(frozen=True, slots=True)
class RelatedObjects:
    # What each LimitRange gives a container that asks for nothing.
    default_requests: Table[Resources] = field(default_factory=dict)
    runtime_classes: Table[RuntimeClass] = field(default_factory=dict)
    claims: Table[VolumeClaim] = field(default_factory=dict)
    volumes: Table[Volume] = field(default_factory=dict)
    storage_classes: Table[StorageClass] = field(default_factory=dict)
    budgets: Table[PodDisruptionBudget] = field(default_factory=dict)
    resource_quotas: Table[ResourceQuota] = field(default_factory=dict)
    # By a pod's uid, or by the key of the job object whose pods could not be created.
    warning_events: dict[str, WarningEvent] = field(default_factory=dict)
    # The labels of kube-system, in which `install` notes what it has found out about the API server.
    cluster_labels: dict[str, str] = field(default_factory=dict)
    # For each node: its CSI drivers, each with the most volumes that it attaches there, or None for any number.
    csi_nodes: Table[dict[str, int | None]] = field(default_factory=dict)
    # By CSI driver: how many nodes have a limit for it.
    limited_drivers: Counter[str] = field(default_factory=Counter)
    csi_drivers: Table[CsiDriver] = field(default_factory=dict)
    storage_capacities: Table[StorageCapacity] = field(default_factory=dict)
    # By API group.
    pod_groups: dict[str, Table[PodGroup]] = field(default_factory=dict)
    # By the uid of a workload.
    check_answers: dict[str, CheckAnswers] = field(default_factory=dict)
    devices: Devices = field(default_factory=Devices)
    neighbours: Neighbours = field(default_factory=Neighbours)


def find(table: Table[T], namespace: str, name: str) -> T | None:
    return table[namespace].get(name) if namespace in table else None


def full_names(table: Table[T]) -> list[str]:
    return [f"{namespace}/{name}" for namespace, names in table.items() for name in names]
