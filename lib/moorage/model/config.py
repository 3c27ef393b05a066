"""What operators configure: queues, flavors, topologies and priorities."""

from collections.abc import Iterable, Iterator
from typing import Any

from moorage.model.fleet import Selector, Taint, Toleration
from moorage.model.value import Value


class Topology(Value, frozen=True):
    name: str = ""
    levels: tuple[str, ...] = ()


class Flavor(Value, frozen=True):
    name: str = ""
    node_labels: dict[str, str] = {}
    node_taints: tuple[Taint, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: str = ""


class Quota(Value, frozen=True):
    resource: str = ""
    nominal: int = 0


class FlavorQuota(Value, frozen=True):
    flavor: str = ""
    quotas: tuple[Quota, ...] = ()


class ResourceGroup(Value, frozen=True):
    flavors: tuple[FlavorQuota, ...] = ()


class Queue(Value, frozen=True):
    name: str = ""
    parent: str = ""
    resource_groups: tuple[ResourceGroup, ...] = ()
    namespace_selector: Selector | None = None

    @property
    def kind(self) -> str:
        return self.name.partition("/")[0]


class PriorityClass(Value, frozen=True):
    name: str = ""
    value: int = 0
    global_default: bool = False


class Namespace(Value, frozen=True):
    name: str = ""
    labels: dict[str, str] = {}


class ObjectRef(Value, frozen=True):
    kind: str = ""
    name: str = ""


ConfigObject = Topology | Flavor | Queue | PriorityClass | Namespace

KINDS: dict[type[ConfigObject], str] = {
    Topology: "topologies",
    Flavor: "flavors",
    Queue: "queues",
    PriorityClass: "priority_classes",
    Namespace: "namespaces",
}


def ref_of(item: ConfigObject) -> ObjectRef:
    return ObjectRef(KINDS[type(item)], item.name)


class Config(Value, frozen=True):
    topologies: tuple[Topology, ...] = ()
    flavors: tuple[Flavor, ...] = ()
    queues: tuple[Queue, ...] = ()
    priority_classes: tuple[PriorityClass, ...] = ()
    namespaces: tuple[Namespace, ...] = ()

    @classmethod
    def of(cls, objects: Iterable[ConfigObject]) -> "Config":
        by_kind: dict[str, Any] = {}
        for item in objects:
            by_kind.setdefault(KINDS[type(item)], []).append(item)
        fields: dict[str, Any] = {kind: tuple(items) for kind, items in by_kind.items()}
        return cls(**fields)

    def objects(self) -> Iterator[ConfigObject]:
        for kind in KINDS.values():
            yield from getattr(self, kind)
